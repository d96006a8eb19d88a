// The kernels' vocabulary in CUDA C++. It needs no header, so NVRTC needs no toolkit.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INLINE static __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define CLUSTER(groups) __cluster_dims__(groups, 1, 1)
#define LOCAL
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((i32)threadIdx.x)
#define GROUP ((i32)blockIdx.x)

// Only constants are restricted: the compiler may move a restricted load above await_inputs().
#define POINTER(type, name) type* name
#define CONSTANT(type, name) const type* __restrict__ name
#define BIND(type, name)

struct alignas(64) TensorMap { u64 words[16]; };
#define TENSOR_MAP(name) const __grid_constant__ TensorMap name

template <class T, int n> struct alignas(sizeof(T) * n) Vector { T lanes[n]; };
#define VECTOR(type, n) Vector<type, n>
#define LANE(vector, i) vector.lanes[i]
#define MAKE(type, n, ...) (Vector<type, n>{{__VA_ARGS__}})
#define LOAD(type, n, pointer) (*(const Vector<type, n>*)(pointer))
#define STORE(type, n, pointer, vector) (*(Vector<type, n>*)(pointer) = vector)

template <class To, class From> INLINE To bitcast(From value) {
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}
#define BITCAST(type, value) bitcast<type>(value)

INLINE u32 shared_address(const void* pointer);

// A tile for a warp group: its address and the distance of eight rows, in chunks, and how its chunks permute.
template <int row_bytes> INLINE u64 describe(const void* tile) {
    const u64 permutation = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : 3;
    return shared_address(tile) >> 4 & 0x3FFF | 1 << 16 | (u64)(row_bytes / 2) << 32 | permutation << 62;
}

// The same for a tile whose rows are the depth. Its columns lie in panels of 128 bytes, `apart` chunks apart.
template <int apart> INLINE u64 describe_panels(const void* tile) { return describe<128>(tile) + (apart - 1 << 16); }

// What follows needs the hardware. The tests have a model of it.
#ifdef __CUDA_ARCH__

#define SHARED(bytes) extern __shared__ __align__(1024) u8 shared[]

INLINE void sync_group() { __syncthreads(); }

// A kernel may start while the one before it still runs. Until this call it reads only constants.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE f32 max_f32(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE f32 min_f32(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE f32 quick_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE f32 quick_reciprocal(f32 x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

INLINE f32 from_float16(u16 h) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE f32 from_bfloat16(u16 h) { return bitcast<f32>((u32)h << 16); }

template <class T> INLINE T exchange(T value, i32 lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
INLINE i32 warp_min(i32 x) { return __reduce_min_sync(~0u, x); }
INLINE i32 warp_sum(i32 x) { return __reduce_add_sync(~0u, x); }
INLINE i32 warp_max(i32 x) { return __reduce_max_sync(~0u, x); }

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Writes zeros, and reads nothing, unless `valid`. Whole chunks may bypass the unit's cache.
template <int bytes, bool is_cached> INLINE void copy_async(void* to, const void* from, bool valid) {
    if (bytes == 16 && !is_cached)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(from), "n"(bytes), "r"(valid ? bytes : 0));
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}

// Four 8x8 matrices. Lane i names row i % 8 of matrix i / 8.
#define MATRIX_LOAD(name, modifier)                                                            \
    INLINE void name(u32* to, const void* row) {                                               \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row))); \
    }
MATRIX_LOAD(load_matrices, "")
MATRIX_LOAD(load_transposed, ".trans")

// mma: c[16x8] += a[16x16] b[16x8].
#define NARROW_FLOAT(name, ptx)                                                                \
    INLINE u16 to_##name(f32 x) { u16 h; asm("cvt.rn." ptx ".f32 %0, %1;" : "=h"(h) : "f"(x)); return h; } \
    INLINE u32 pair_##name(f32 low, f32 high) {                                                \
        u32 pair;                                                                              \
        asm("cvt.rn." ptx "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));            \
        return pair;                                                                           \
    }                                                                                          \
    INLINE void mma_##name(f32* c, const u32* a, const u32* b) {                               \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." ptx "." ptx ".f32 "                       \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                   \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));               \
    }
NARROW_FLOAT(float16, "f16")
NARROW_FLOAT(bfloat16, "bf16")

// dot: sum plus the products of two int16 with the low or the high two of four bytes.
// mma: c[16x8] += a[16x32] b[32x8]. The right operand is always int8.
#define BYTE(name, ptx, word)                                                                  \
    template <bool is_high> INLINE i32 dot_##name(u32 bytes, u32 pair, i32 sum) {              \
        if (is_high) asm("dp2a.hi.s32." word " %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes)); \
        else asm("dp2a.lo.s32." word " %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(bytes));  \
        return sum;                                                                            \
    }                                                                                          \
    INLINE void mma_##name(i32* c, const u32* a, const u32* b) {                               \
        asm("mma.sync.aligned.m16n8k32.row.col.s32." ptx ".s8.s32 "                            \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
            : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                   \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));               \
    }
BYTE(int8, "s8", "s32")
BYTE(uint8, "u8", "u32")

// The rest is for compute capability 9.0 alone.
#if __CUDA_ARCH__ == 900

// Products of warp groups. They read shared memory by themselves.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
// Keeps the compiler from moving a use of a register to where a product may be using it.
INLINE void settle(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
INLINE void settle(i32& x) { asm volatile("" : "+r"(x) :: "memory"); }
INLINE void settle(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

#define TYPES_float16 "k16.f32.f16.f16 "
#define TYPES_bfloat16 "k16.f32.bf16.bf16 "
#define TYPES_int8 "k32.s32.s8.s8 "
#define TYPES_uint8 "k32.s32.u8.s8 "
#define WGMMA(type, columns, flag, operands)                                                   \
    "{ .reg .pred adds; setp.ne.b32 adds, " flag ", 0; "                                       \
    "wgmma.mma_async.sync.aligned.m64n" #columns TYPES_##type operands "; }"
#define WGMMA_SHARED(type, columns, flag, operands, ...)                                       \
    asm volatile(WGMMA(type, columns, flag, operands) : __VA_ARGS__ : "l"(a), "l"(b), "r"(adds))
#define WGMMA_REGISTERS(type, columns, flag, operands, ...)                                    \
    asm volatile(WGMMA(type, columns, flag, operands) : __VA_ARGS__                            \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds))

// Roles. The compiler keeps what follows from a shuffle's result once for the whole warp.
INLINE i32 uniform(i32 x) { return __shfl_sync(~0u, x, 0); }
INLINE bool is_elected() {
    u32 result;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(result));
    return result;
}
template <int count> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count)); }
template <int count> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count)); }

// Barriers in shared memory. A phase ends when all its arrivals, and all the bytes that it expects, have come.
INLINE void init_barrier(u64* barrier, i32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
template <int groups> INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    groups > 1 ? sync_cluster() : sync_group();
}
// Waits while the current phase has this parity.
INLINE void await_barrier(u64* barrier, i32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}
INLINE void expect_bytes(u64* barrier, i32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// The warp arrives once at this barrier of each group of the cluster.
template <int groups> INLINE void arrive(u64* barrier) {
    if (groups == 1)
        asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :: "r"(shared_address(barrier)), "r"(THREAD % 32) : "memory");
    else
        asm volatile("{ .reg .pred p; .reg .b32 to; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 to, %0, %1; "
                     "@p mbarrier.arrive.shared::cluster.b64 _, [to]; }"
                     :: "r"(shared_address(barrier)), "r"(THREAD % 32), "n"(groups) : "memory");
}

// The copy engine. A box goes to the same place, and the same barrier, in each of the first `groups` groups.
INLINE void prefetch_map(const TensorMap& map) {
    if (THREAD == 32) asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}
#define BOX(rank, corner) \
    "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes" corner
#define COPY_BOX(rank, corner, ...)                                                                         \
    if (groups == 1)                                                                                        \
        asm volatile(BOX(rank, " [%0], [%1, {" corner "}], [%2];") :: BOX_OPERANDS, __VA_ARGS__ : "memory"); \
    else                                                                                                    \
        asm volatile(BOX(rank, ".multicast::cluster [%0], [%1, {" corner "}], [%2], %3;")                   \
                     :: BOX_OPERANDS, __VA_ARGS__ : "memory")
#define BOX_OPERANDS "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier)), "h"((u16)((1 << groups) - 1))
template <int groups, class... Corner>
INLINE void copy_box(void* to, u64* barrier, const TensorMap& map, Corner... corner) {
    const i32 rank = sizeof...(corner), at[5] = {corner...};
    if (rank == 2) { COPY_BOX(2, "%4, %5", "r"(at[0]), "r"(at[1])); }
    if (rank == 3) { COPY_BOX(3, "%4, %5, %6", "r"(at[0]), "r"(at[1]), "r"(at[2])); }
    if (rank == 4) { COPY_BOX(4, "%4, %5, %6, %7", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])); }
    if (rank == 5) { COPY_BOX(5, "%4, %5, %6, %7, %8", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])); }
}
// One tap, `right` and `down` from the corner, of the windows from the one at `column`, `row` and `image` on.
#define COPY_WINDOWS(modifier, rest)                                                                        \
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" modifier \
                 " [%0], [%1, {%4, %5, %6, %7}], [%2], {%8, %9}" rest ";" :: BOX_OPERANDS, "r"(channel),    \
                 "r"(column), "r"(row), "r"(image), "h"(right), "h"(down) : "memory")
template <int groups> INLINE void copy_windows(
    void* to, u64* barrier, const TensorMap& map, i32 channel, i32 column, i32 row, i32 image, u16 right, u16 down
) {
    if (groups == 1) COPY_WINDOWS("", "");
    else COPY_WINDOWS(".multicast::cluster", ", %3");
}
#endif

#endif
