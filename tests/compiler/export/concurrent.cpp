// Runs contexts of two libraries at once, and counts the answers that differ from those of a lone run.

#include <atomic>
#include <cstdio>
#include <thread>
#include <vector>

#include "first.h"
#include "second.h"

static std::vector<float> run_first(first_context *context, int seed) {
    std::vector<float> x(first_input(0)->bytes / 4), y(first_output(0)->bytes / 4);
    for (size_t i = 0; i < x.size(); i++) x[i] = float((i * size_t(seed + 2)) % 17) - 8;
    const void *inputs[] = {x.data()};
    void *outputs[] = {y.data()};
    return first_run(context, inputs, outputs) == FIRST_OK ? y : std::vector<float>();
}

static std::vector<uint8_t> run_second(second_context *context, int seed) {
    std::vector<uint8_t> x(second_input(0)->bytes), y(second_output(0)->bytes);
    for (size_t i = 0; i < x.size(); i++) x[i] = uint8_t(i * size_t(seed + 2));
    const void *inputs[] = {x.data()};
    void *outputs[] = {y.data()};
    return second_run(context, inputs, outputs) == SECOND_OK ? y : std::vector<uint8_t>();
}

int main() {
    std::atomic<int> differing(0);
    std::vector<std::thread> callers;
    first_context *lone_first = first_create(1);
    second_context *lone_second = second_create(1);
    for (int seed = 0; seed < 4; seed++) {
        auto a = run_first(lone_first, seed);
        auto b = run_second(lone_second, seed);
        callers.emplace_back([=, &differing] {
            for (int round = 0; round < 5; round++) {
                first_context *first = first_create(2);
                second_context *second = second_create(2);
                for (int i = 0; i < 40; i++)
                    differing += a.empty() || b.empty() || run_first(first, seed) != a || run_second(second, seed) != b;
                first_destroy(first);
                second_destroy(second);
            }
        });
    }
    for (auto &caller : callers) caller.join();
    first_destroy(lone_first);
    second_destroy(lone_second);
    std::printf("%d differ\n", differing.load());
}
