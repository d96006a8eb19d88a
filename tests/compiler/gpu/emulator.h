// A model of the hardware half of cuda.h, so that the host can run CUDA kernels.
//
// Threads are coroutines. It is as unkind as the hardware may be: each warp runs alone until it must wait,
// and an asynchronous copy spoils its target at once but lands only when it is awaited.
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
#define __grid_constant__
#define __cluster_dims__(x, y, z)
#define SHARED(bytes)

static struct { unsigned x; } threadIdx, blockIdx;
static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }

#include "cuda.h"

// A tensor map is passed as the address of these fields.
struct Layout { const u8* start; i64 itemsize, box[5], shape[5], strides[5], lower[2], upper[2], steps[2]; };
#undef TENSOR_MAP
#define TENSOR_MAP(name) const Layout* name

struct Barrier { u8 phase, arrivals, pending; i32 bytes; };
struct Meeting { u8 phase; int count; };
struct Copy { void* to; const void* from; int bytes, group; };
struct Product {
    void* c;
    u64 a, b;
    int columns, itemsize, group;
    f32 (*widen)(u16);
    bool adds, is_from_registers;
    u16 left[2][16];
};
static struct Thread {
    ucontext_t context;
    const u8* phase;  // It waits while this holds `awaited`.
    u8 awaited;
    bool is_done;
    int turn, committed, copy_count;
    Copy copies[1024];
    u64 offers[2][6];
    int products_committed, product_count;
    Product products[64];
    char stack[1 << 16];
} threads[2][512];
static ucontext_t scheduler;
alignas(1024) static u8 memories[2][1 << 18];
static Meeting warp_meetings[2][16], group_meetings[2], cluster_meeting;
static int member, cluster_size, group_size, living[2];
#define SELF threads[member][threadIdx.x]
#define shared memories[member]

static void wait_while(const u8* phase, u8 value) {
    SELF.phase = phase, SELF.awaited = value;
    if (*phase == value) swapcontext(&SELF.context, &scheduler);
    SELF.phase = nullptr;
}
static void meet(Meeting& meeting, int count) {
    if (++meeting.count < count) wait_while(&meeting.phase, meeting.phase);
    else meeting.count = 0, meeting.phase++;
}
static void sync_warp() { meet(warp_meetings[member][threadIdx.x / 32], 32); }
static void sync_group() { meet(group_meetings[member], living[member]); }
static void sync_cluster() { meet(cluster_meeting, cluster_size * group_size); }
static void await_inputs() {}

// Every lane offers some words, and can then read those of the others.
static void offer(const u64* words, int count) {
    memcpy(SELF.offers[SELF.turn ^= 1], words, 8 * count);
    sync_warp();
}
static u64 offered(int lane, int word) {
    return threads[member][threadIdx.x / 32 * 32 + lane].offers[SELF.turn][word];
}

static f32 max_f32(f32 a, f32 b) { return a > b || a != a ? a : b; }
static f32 min_f32(f32 a, f32 b) { return a < b || a != a ? a : b; }
static f32 quick_exp2(f32 x) { return exp2f(x); }
static f32 quick_reciprocal(f32 x) { return 1 / x; }
static f32 from_int8(u16 x) { return (i8)x; }
static f32 from_uint8(u16 x) { return (u8)x; }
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

static i32 warp_max(i32 x) {
    for (int lanes = 1; lanes < 32; lanes *= 2) x = max(x, exchange(x, lanes));
    return x;
}
static i32 warp_sum(i32 x) {
    for (int lanes = 1; lanes < 32; lanes *= 2) x += exchange(x, lanes);
    return x;
}
static i32 warp_min(i32 x) { return ~warp_max(~x); }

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

static void load_fragments(u32* to, const void* row, bool is_transposed) {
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
static void load_matrices(u32* to, const void* row) { load_fragments(to, row, false); }
static void load_transposed(u32* to, const void* row) { load_fragments(to, row, true); }

// A register holds `count` elements. The right operand of bytes is always signed.
template <int count, class Sum> static void mma(Sum* c, const u32* a, const u32* b, f32 (*widen)(u16)) {
    u64 words[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    offer(words, 6);
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 8 * count; k++) {
            int half = k / (4 * count), lane = k / count % 4, shift = k % count * 32 / count;
            u64 left = offered(row % 8 * 4 + lane, row / 8 + half * 2), right = offered(column * 4 + lane, 4 + half);
            c[i] += (Sum)(widen(left >> shift) * (count == 4 ? from_int8 : widen)(right >> shift));
        }
    }
}
#define BYTE(name, type)                                                                         \
    static void mma_##name(i32* c, const u32* a, const u32* b) { mma<4>(c, a, b, from_##name); } \
    template <bool is_high> static i32 dot_##name(u32 bytes, u32 pair, i32 sum) {                \
        bytes >>= 16 * is_high;                                                                  \
        return sum + (type)bytes * (i16)pair + (type)(bytes >> 8) * (i16)(pair >> 16);           \
    }
BYTE(int8, i8)
BYTE(uint8, u8)
#define NARROW_FLOAT(name)                                                                       \
    static u32 pair_##name(f32 low, f32 high) { return to_##name(low) | to_##name(high) << 16; } \
    static void mma_##name(f32* c, const u32* a, const u32* b) { mma<2>(c, a, b, from_##name); }
NARROW_FLOAT(float16)
NARROW_FLOAT(bfloat16)

static u32 shared_address(const void* pointer) { return (const u8*)pointer - shared; }
static void publish_copies() {}
static void open_products() {}
template <class T> static void settle(T&) {}
static void commit_products() { SELF.products_committed++; }

template <class Sum> static Product& start_product(Sum* c, u64 b, int columns, f32 (*widen)(u16), bool adds) {
    int itemsize = (Sum)0.5 ? 2 : 1;
    return SELF.products[SELF.product_count++] = {c, 0, b, columns, itemsize, SELF.products_committed, widen, adds};
}
static void take_left(Product& product, const u32* a) {
    u64 words[] = {a[0], a[1], a[2], a[3]};
    offer(words, 4);
    product.is_from_registers = true;
    for (int i = 0; i < 32; i++) {
        int half = i / 16, k = i % 16;
        product.left[half][k] = offered(threadIdx.x % 32 / 4 * 4 + k % 8 / 2, half + k / 8 * 2) >> k % 2 * 16;
    }
}
#define WGMMA_SHARED(type, columns, ...) start_product(c, b, columns, from_##type, adds).a = a
#define WGMMA_REGISTERS(type, columns, ...) take_left(start_product(c, b, columns, from_##type, adds), a)

static u8* permuted(u8* memory, u32 address, int row_bytes) {
    return memory + (address ^ address >> 3 & (row_bytes - 16));
}
// The element at a byte of a tile's row. Bytes beyond the row's end lie in the next panel.
static u16 described(u64 descriptor, int row, int byte, int itemsize) {
    int row_bytes = 256 >> (descriptor >> 62);
    u32 chunk = (descriptor & 0x3FFF) + row / 8 * (descriptor >> 32 & 0x3FFF) + byte / row_bytes * (descriptor >> 16 & 0x3FFF);
    const u8* place = permuted(shared, 16 * chunk + row % 8 * row_bytes + byte % row_bytes, row_bytes);
    return itemsize == 1 ? *place : *(const u16*)place;
}
static void multiply(const Product& p) {
    int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4, size = p.itemsize;
    f32 left[2][32];
    for (int half = 0; half < 2; half++)
        for (int k = 0; k < 32 / size; k++)
            left[half][k] = p.widen(p.is_from_registers ? p.left[half][k] : described(p.a, row + 8 * half, k * size, size));
    for (int i = 0; i < p.columns / 4; i++) {
        int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
        f32 sums[2] = {};  // They are exact for bytes.
        for (int k = 0; k < 32 / size; k++) {
            u16 bits = p.is_from_registers ? described(p.b, k, 2 * column, 2) : described(p.b, column, k * size, size);
            f32 right = size == 1 ? from_int8(bits) : p.widen(bits);
            sums[0] += left[0][k] * right, sums[1] += left[1][k] * right;
        }
        for (int half = 0; half < 2; half++) {
            int at = i / 2 * 4 + half * 2 + i % 2;
            if (size == 1) ((i32*)p.c)[at] = (p.adds ? ((i32*)p.c)[at] : 0) + (i32)sums[half];
            else ((f32*)p.c)[at] = (p.adds ? ((f32*)p.c)[at] : 0) + sums[half];
        }
    }
}
// A product, like a copy, happens only when it is awaited.
template <int pending> static void await_products() {
    int kept = 0;
    for (int n = 0; n < SELF.product_count; n++)
        if (SELF.products[n].group >= SELF.products_committed - pending) SELF.products[kept++] = SELF.products[n];
        else multiply(SELF.products[n]);
    SELF.product_count = kept;
}

static i32 uniform(i32 x) { return exchange(x, threadIdx.x % 32); }
static bool is_elected() { return sync_warp(), threadIdx.x % 32 == 0; }
template <int count> static void give_registers() {}
template <int count> static void take_registers() {}

static void count_at(u64* address, int group, int arrivals, int bytes) {
    Barrier& barrier = *(Barrier*)(memories[group] + ((u8*)address - memories[0]) % sizeof(shared));
    if (!living[group] || barrier.pending < arrivals) abort();
    barrier.pending -= arrivals, barrier.bytes += bytes;
    if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}
static void init_barrier(u64* barrier, i32 arrivals) { *(Barrier*)barrier = {0, (u8)arrivals, (u8)arrivals, 0}; }
template <int groups> static void publish_barriers() { groups > 1 ? sync_cluster() : sync_group(); }
static void await_barrier(u64* barrier, i32 parity) { wait_while(&((Barrier*)barrier)->phase, parity); }
static void expect_bytes(u64* barrier, i32 bytes) { count_at(barrier, member, 1, bytes); }
template <int groups> static void arrive(u64* barrier) {
    sync_warp();
    if (threadIdx.x % 32 < groups) count_at(barrier, groups > 1 ? threadIdx.x % 32 : member, 1, 0);
}

// Boxes land one at a time, and only when no thread can go on.
static struct Box { int group, address, rank, bytes; u64* barrier; const Layout* layout; i32 corner[6]; } boxes[256];
static int box_count;
static void prefetch_map(const Layout*) {}
template <int groups, class... Corner> static void copy_box(void* to, u64* barrier, const Layout* layout, Corner... corner) {
    int rank = min(sizeof...(corner), layout->steps[0] ? 4 : 5), bytes = layout->itemsize, address = shared_address(to);
    for (int axis = 0; axis < rank; axis++) bytes *= layout->box[axis];
    if (address % 1024) abort();
    for (int i = 0; i < groups; i++) {
        int group = groups > 1 ? i : member;
        memset(memories[group] + address, 0xFF, bytes);
        boxes[box_count++] = {group, address, rank, bytes, barrier, layout, {corner...}};
    }
}
template <int groups, class... Arguments> static void copy_windows(Arguments... all) { copy_box<groups>(all...); }

// Finds the indices of a box's element.
static void locate(const Box& box, i64 element, i64* at) {
    const Layout& layout = *box.layout;
    i64 windows = layout.steps[0] ? element / layout.box[0] : 0;
    for (int axis = 0; axis < box.rank; element /= layout.box[axis++])
        at[axis] = box.corner[axis] + (axis && layout.steps[0] ? 0 : element % layout.box[axis]);
    for (int i = 0; i < 2 && layout.steps[0]; i++) {
        i64 count = (layout.shape[i + 1] - 1 + layout.upper[i] - layout.lower[i]) / layout.steps[i] + 1;
        windows += (at[i + 1] - layout.lower[i]) / layout.steps[i];
        at[i + 1] = layout.lower[i] + windows % count * layout.steps[i] + box.corner[4 + i];
        windows /= count;
    }
    at[3] += windows;
}
static void land(const Box box) {
    const Layout& layout = *box.layout;
    for (int byte = 0; byte < box.bytes; byte += layout.itemsize) {
        i64 at[5] = {}, offset = 0;
        bool is_inside = true;
        locate(box, byte / layout.itemsize, at);
        for (int axis = 0; axis < box.rank; axis++)
            is_inside &= 0 <= at[axis] && at[axis] < layout.shape[axis], offset += at[axis] * layout.strides[axis];
        u8* place = permuted(memories[box.group], box.address + byte, 128);
        is_inside ? memcpy(place, layout.start + offset, layout.itemsize) : memset(place, 0, layout.itemsize);
    }
    count_at(box.barrier, box.group, 0, -box.bytes);
}

// Every argument has 64 bits, and a function may be given more than it takes.
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]
static void (*kernel)(...);
static const i64* arguments;
static void run_thread() {
    const i64* a = arguments;
    kernel(EIGHT(a, 0), EIGHT(a, 8), EIGHT(a, 16), EIGHT(a, 24), EIGHT(a, 32), EIGHT(a, 40));
    Meeting& meeting = group_meetings[member];
    SELF.is_done = true;
    if (--living[member] == meeting.count) meeting.count = 0, meeting.phase++;
}

// Runs a warp until all its threads wait or have ended, and returns whether any of them ran.
static bool run_warp(unsigned first) {
    bool has_run = false;
    for (bool goes_on = true; goes_on; has_run |= goes_on) {
        goes_on = false;
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++)
            if (!SELF.is_done && !(SELF.phase && *SELF.phase == SELF.awaited))
                swapcontext(&scheduler, &SELF.context), goes_on = true;
    }
    return has_run;
}

static void start_group(int shared_bytes) {
    memset(shared, 0xFF, shared_bytes + 1024);
    living[member] = group_size;
    for (threadIdx.x = 0; threadIdx.x < (unsigned)group_size; threadIdx.x++) {
        getcontext(&SELF.context);
        SELF.context.uc_stack = {SELF.stack, 0, sizeof(SELF.stack)};
        SELF.context.uc_link = &scheduler;
        makecontext(&SELF.context, run_thread, 0);
        SELF.is_done = SELF.turn = SELF.committed = SELF.copy_count = SELF.product_count = 0;
    }
}

extern "C" void launch(void (*function)(...), const i64* given, int groups, int cluster, int count, int shared_bytes) {
    kernel = function, arguments = given, cluster_size = cluster, group_size = count;
    for (int first_group = 0; first_group < groups; first_group += cluster) {
        for (member = 0; member < cluster; member++) start_group(shared_bytes);
        while (living[0] + living[1]) {
            bool has_run = false;
            for (member = 0; member < cluster; member++) {
                blockIdx.x = first_group + member;
                for (int first = 0; first < count; first += 32) has_run |= run_warp(first);
            }
            if (has_run) continue;
            if (!box_count) abort();  // a deadlock
            land(boxes[0]);
            memmove(boxes, boxes + 1, --box_count * sizeof(Box));
        }
        for (member = 0; member < cluster; member++)
            for (int i = 0; i < 1024; i++)
                if (box_count || shared[shared_bytes + i] != 0xFF) abort();
    }
}
