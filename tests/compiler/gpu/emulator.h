// A model of the hardware half of cuda.h, so that the host can run CUDA kernels.
//
// Threads are coroutines. It is as unkind as the hardware may be: each warp runs alone until it reaches a
// barrier, and an asynchronous copy spoils its target at once but lands only when it is awaited.
// The fragment layouts are those of the PTX manual, under "Matrix Fragments for mma.m16n8k16" and "ldmatrix";
// those of warp groups are under "Matrix Descriptor Format".

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(threads, resident)
#define SHARED(bytes)

static struct { unsigned x; } threadIdx, blockIdx;
static inline int min(int a, int b) { return a < b ? a : b; }

#include "cuda.h"

enum State { READY, AT_WARP_BARRIER, AT_GROUP_BARRIER, DONE };
struct Copy { void* to; const void* from; int bytes, group; };
struct Product { f32* c; u64 a, b; int columns; f32 (*widen)(u16); int group; };
static struct Thread {
    ucontext_t context;
    State state;
    int turn, committed, copy_count;
    Copy copies[1024];
    u64 offers[2][6];
    int products_committed, product_count;
    Product products[64];
    char stack[1 << 16];
} threads[512];
static ucontext_t scheduler;
alignas(1024) static u8 shared[1 << 18];
#define SELF threads[threadIdx.x]

static void pause_as(State state) {
    SELF.state = state;
    swapcontext(&SELF.context, &scheduler);
}
static void sync_group() { pause_as(AT_GROUP_BARRIER); }
static void await_inputs() {}

// Every lane offers some words, and can then read those of the others.
static void offer(const u64* words, int count) {
    memcpy(SELF.offers[SELF.turn ^= 1], words, 8 * count);
    pause_as(AT_WARP_BARRIER);
}
static u64 offered(int lane, int word) { return threads[threadIdx.x / 32 * 32 + lane].offers[SELF.turn][word]; }

static f32 max_f32(f32 a, f32 b) { return a > b || a != a ? a : b; }
static f32 min_f32(f32 a, f32 b) { return a < b || a != a ? a : b; }
static f32 quick_exp2(f32 x) { return exp2f(x); }
static f32 from_float16(u16 h) { return bitcast<_Float16>(h); }
static u16 to_float16(f32 x) { return bitcast<u16>((_Float16)x); }
static f32 from_bfloat16(u16 h) { return bitcast<f32>((u32)h << 16); }
static u16 to_bfloat16(f32 x) {
    u32 bits = bitcast<u32>(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T> static T exchange(T value, i32 lane_mask) {
    u64 word = 0;
    memcpy(&word, &value, sizeof(T));
    offer(&word, 1);
    return bitcast<T>(offered(threadIdx.x % 32 ^ lane_mask, 0));
}

template <int bytes, bool is_cached> static void copy_async(void* to, const void* from, bool valid) {
    if ((u64)to % bytes || (u64)from % bytes) abort();
    memset(to, 0xFF, bytes);
    SELF.copies[SELF.copy_count++] = {to, valid ? from : nullptr, bytes, SELF.committed};
}
static void commit_copies() { SELF.committed++; }
template <int pending> static void await_copies() {
    int kept = 0;
    for (int i = 0; i < SELF.copy_count; i++) {
        Copy copy = SELF.copies[i];
        if (copy.group >= SELF.committed - pending) SELF.copies[kept++] = copy;
        else if (copy.from) memcpy(copy.to, copy.from, copy.bytes);
        else memset(copy.to, 0, copy.bytes);
    }
    SELF.copy_count = kept;
}

static void load_fragments(u32* to, const u16* row, bool is_transposed) {
    u64 word = (u64)row;
    if (word % 16) abort();
    offer(&word, 1);
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto at = [&](int i, int j) { return (u32)((const u16*)offered(matrix * 8 + i, 0))[j]; };
        to[matrix] = is_transposed ? at(pair, group) | at(pair + 1, group) << 16
                                   : at(group, pair) | at(group, pair + 1) << 16;
    }
}
static void load_matrices(u32* to, const u16* row) { load_fragments(to, row, false); }
static void load_transposed(u32* to, const u16* row) { load_fragments(to, row, true); }

static void mma(f32* c, const u32* a, const u32* b, f32 (*widen)(u16)) {
    u64 words[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    offer(words, 6);
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) {
            u64 left = offered(row % 8 * 4 + k % 8 / 2, row / 8 + k / 8 * 2);
            u64 right = offered(column * 4 + k % 8 / 2, 4 + k / 8);
            c[i] += widen(left >> k % 2 * 16) * widen(right >> k % 2 * 16);
        }
    }
}
#define NARROW_FLOAT(name)                                                                       \
    static u32 pair_##name(f32 low, f32 high) { return to_##name(low) | to_##name(high) << 16; } \
    static void mma_##name(f32* c, const u32* a, const u32* b) { mma(c, a, b, from_##name); }
NARROW_FLOAT(float16)
NARROW_FLOAT(bfloat16)

static u32 shared_address(const void* pointer) { return (const u8*)pointer - shared; }
static void publish_copies() {}
static void open_products() {}
static void settle(f32&) {}
static void commit_products() { SELF.products_committed++; }
#define WGMMA(type, columns, ...) \
    SELF.products[SELF.product_count++] = {c, a, b, columns, from_##type, SELF.products_committed}

static u16 described(u64 descriptor, int row, int k) {
    int row_bytes = 256 >> (descriptor >> 62);
    u32 address = (descriptor & 0x3FFF) * 16 + row / 8 * (descriptor >> 32 & 0x3FFF) * 16 + row % 8 * row_bytes + 2 * k;
    return *(u16*)(shared + (address ^ address >> 3 & (row_bytes - 16)));
}
// A product, like a copy, happens only when it is awaited.
template <int pending> static void await_products() {
    int kept = 0, lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    for (int n = 0; n < SELF.product_count; n++) {
        Product p = SELF.products[n];
        if (p.group >= SELF.products_committed - pending) SELF.products[kept++] = p;
        else for (int i = 0; i < p.columns / 2; i++) {
            int row = warp * 16 + lane / 4 + i % 4 / 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
            for (int k = 0; k < 16; k++) p.c[i] += p.widen(described(p.a, row, k)) * p.widen(described(p.b, column, k));
        }
    }
    SELF.product_count = kept;
}

// Every argument has 64 bits, and a function may be given more than it takes.
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]
static void (*kernel)(...);
static const i64* arguments;
static void run_thread() {
    kernel(EIGHT(arguments, 0), EIGHT(arguments, 8), EIGHT(arguments, 16), EIGHT(arguments, 24));
    pause_as(DONE);
}

// Returns whether the warp has ended; if not, it waits at the group's barrier.
static bool run_warp(int first) {
    for (;;) {
        int waiting = 0, done = 0;
        for (threadIdx.x = first; threadIdx.x < first + 32u; threadIdx.x++) {
            if (SELF.state != DONE) swapcontext(&scheduler, &SELF.context);
            waiting += SELF.state == AT_WARP_BARRIER;
            done += SELF.state == DONE;
        }
        if (!waiting) return done == 32;
        if (waiting < 32) abort();
    }
}

extern "C" void launch(void (*function)(...), const i64* given, int groups, int count, int shared_bytes) {
    kernel = function, arguments = given;
    for (blockIdx.x = 0; blockIdx.x < (unsigned)groups; blockIdx.x++) {
        memset(shared, 0xFF, shared_bytes + 1024);
        for (threadIdx.x = 0; threadIdx.x < (unsigned)count; threadIdx.x++) {
            getcontext(&SELF.context);
            SELF.context.uc_stack = {SELF.stack, 0, sizeof(SELF.stack)};
            makecontext(&SELF.context, run_thread, 0);
            SELF.state = READY, SELF.turn = SELF.committed = SELF.copy_count = SELF.product_count = 0;
        }
        for (int ended = 0; ended < count;) {
            ended = 0;
            for (int first = 0; first < count; first += 32) ended += 32 * run_warp(first);
        }
        for (int i = 0; i < 1024; i++)
            if (shared[shared_bytes + i] != 0xFF) abort();
    }
}
