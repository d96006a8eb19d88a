/* Spots keywords in a WAV file, with MLPerf Tiny's model as a C library.

       nnjit export kws_ref_model.tflite --name kws -o kws
       cc -O2 -Ikws keywords.c kws/kws.o -pthread -lm -o keywords
       ./keywords yes.wav

   The file must be 16-bit mono PCM at 16 kHz, and the machine little-endian. */

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "kws.h"

enum { RATE = 16000, HOP = RATE / 4, WINDOW = 480, STRIDE = 320, FFT = 512, FRAMES = 49, BANDS = 40, CEPSTRA = 10 };

static const char *const WORDS[] = {"down", "go", "left", "no", "off", "on", "right", "stop", "up", "yes"};
static const double PI = 3.14159265358979323846;

/* Leaves the file at its samples, and returns their number, or 0 for another format. */
static size_t open_samples(FILE *file) {
    char riff[12];
    uint16_t format[8] = {0};
    struct { char name[4]; uint32_t bytes; } chunk;
    if (!fread(riff, sizeof riff, 1, file) || memcmp(riff + 8, "WAVE", 4)) return 0;
    while (fread(&chunk, sizeof chunk, 1, file)) {
        long end = ftell(file) + (long)(chunk.bytes + chunk.bytes % 2);
        if (!memcmp(chunk.name, "fmt ", 4) && !fread(format, sizeof format, 1, file)) return 0;
        if (!memcmp(chunk.name, "data", 4))
            return format[0] == 1 && format[1] == 1 && format[2] == RATE && format[7] == 16 ? chunk.bytes / 2 : 0;
        fseek(file, end, SEEK_SET);
    }
    return 0;
}

static double mel(double hertz) { return 1127 * log(1 + hertz / 700); }

/* Computes the logarithms of one frame's mel bands, from 20 to 4,000 Hz. */
static void log_mel(const int16_t *samples, double gain, double *bands) {
    static double cosines[FFT], hann[WINDOW];
    const double width = (mel(4000) - mel(20)) / (BANDS + 1);
    if (cosines[0] < 1) {
        for (int i = 0; i < FFT; i++) cosines[i] = cos(2 * PI * i / FFT);
        for (int i = 0; i < WINDOW; i++) hann[i] = 0.5 - 0.5 * cos(2 * PI * i / WINDOW);
    }
    memset(bands, 0, BANDS * sizeof *bands);
    for (int bin = 1; bin <= FFT / 4; bin++) {
        double real = 0, imaginary = 0, place = (mel((double)bin * RATE / FFT) - mel(20)) / width;
        for (int i = 0; i < WINDOW; i++) {
            real += samples[i] * hann[i] * cosines[bin * i % FFT];
            imaginary += samples[i] * hann[i] * cosines[(bin * i + FFT / 4) % FFT];
        }
        for (int band = 0; band < BANDS; band++)
            bands[band] += gain * hypot(real, imaginary) * fmax(0, 1 - fabs(place - band - 1));
    }
    for (int band = 0; band < BANDS; band++) bands[band] = log(bands[band] + 1e-6);
}

/* Turns a second of sound into the model's input: quantised MFCCs. */
static void extract_features(const int16_t *samples, int8_t *features) {
    const kws_tensor *input = kws_input(0);
    double peak = 1, bands[BANDS];
    for (int i = 0; i < RATE; i++) peak = fmax(peak, samples[i]);
    for (int frame = 0; frame < FRAMES; frame++) {
        log_mel(samples + frame * STRIDE, 1 / peak, bands);
        for (int k = 0; k < CEPSTRA; k++) {
            double sum = 0;
            for (int band = 0; band < BANDS; band++) sum += bands[band] * cos(PI * k * (band + 0.5) / BANDS);
            double stored = round(sum * sqrt(2.0 / BANDS) / input->scales[0]) + (double)input->zero_points[0];
            *features++ = (int8_t)fmin(fmax(stored, -128), 127);
        }
    }
}

int main(int argc, char **argv) {
    static char memory[1 << 18];
    static int16_t samples[RATE];
    int8_t features[FRAMES * CEPSTRA], scores[12]; /* The last two are silence and any other word. */
    const void *inputs[] = {features};
    void *outputs[] = {scores};

    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    size_t left = file ? open_samples(file) : 0;
    kws_context *context = kws_create_in(memory, sizeof memory);
    if (!left || !context) {
        fputs(left ? "this processor is not supported\n" : "give a WAV file: 16-bit, mono, 16 kHz\n", stderr);
        return 1;
    }
    for (size_t start = 0, kept = 0; left; start += HOP, kept = RATE - HOP) {
        memmove(samples, samples + HOP, kept * sizeof *samples);
        memset(samples + kept, 0, (RATE - kept) * sizeof *samples);
        size_t count = fread(samples + kept, sizeof *samples, left < RATE - kept ? left : RATE - kept, file);
        left = count ? left - count : 0;

        extract_features(samples, features);
        int result = kws_run(context, inputs, outputs);
        if (result != KWS_OK) {
            fprintf(stderr, "%s\n", kws_error_text(result));
            return 1;
        }
        for (int word = 0; word < 10; word++) {
            double chance = (double)(scores[word] - kws_output(0)->zero_points[0]) * kws_output(0)->scales[0];
            if (chance > 0.6) printf("%6.2f s  %-5s  %.2f\n", (double)start / RATE, WORDS[word], chance);
        }
    }
    kws_destroy(context);
    return fclose(file);
}
