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
#define LOCAL
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((i32)threadIdx.x)
#define GROUP ((i32)blockIdx.x)

// Only constants are restricted: the compiler may move a restricted load above await_inputs().
#define POINTER(type, name) type* name
#define CONSTANT(type, name) const type* __restrict__ name
#define BIND(type, name)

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

INLINE f32 from_float16(u16 h) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
INLINE f32 from_bfloat16(u16 h) { return bitcast<f32>((u32)h << 16); }

template <class T> INLINE T exchange(T value, i32 lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }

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
    INLINE void name(u32* to, const u16* row) {                                                \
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

// Products of warp groups, which only compute capability 9.0 has. They read shared memory by themselves.
#if __CUDA_ARCH__ == 900
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
// Keeps the compiler from moving a use of a sum to where a product may be writing it.
INLINE void settle(f32& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

#define PTX_float16 "f16"
#define PTX_bfloat16 "bf16"
#define WGMMA(type, columns, operands, ...)                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." PTX_##type "." PTX_##type \
                 " " operands ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b))
#endif

#endif
