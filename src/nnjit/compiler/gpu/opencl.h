// The kernels' vocabulary in OpenCL C 1.2.

#pragma OPENCL FP_CONTRACT OFF

#define TYPE(name, base)      \
    typedef base name;        \
    typedef base##2 name##x2; \
    typedef base##4 name##x4; \
    typedef base##8 name##x8;
TYPE(i8, char) TYPE(u8, uchar) TYPE(i16, short) TYPE(u16, ushort)
TYPE(i32, int) TYPE(u32, uint) TYPE(i64, long) TYPE(u64, ulong) TYPE(f32, float)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
TYPE(f64, double)
#endif

#define INLINE static inline
#define KERNEL(threads, resident) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define LOCAL __local
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((i32)get_local_id(0))
#define GROUP ((i32)get_group_id(0))
#define SHARED(bytes) __local uint4 shared[(bytes + 15) / 16]

// An argument is a whole buffer, so its offset comes apart.
#define POINTER(type, name) __global u8* name##_buffer, i64 name##_offset
#define CONSTANT(type, name) __global const u8* restrict name##_buffer, i64 name##_offset
#define BIND(type, name) __global type* name = (__global type*)(name##_buffer + name##_offset)

#define VECTOR(type, n) type##x##n
#define LANE(vector, i) vector.s##i
#define MAKE(type, n, ...) ((type##x##n)(__VA_ARGS__))
#define LOAD(type, n, pointer) vload##n(0, pointer)
#define STORE(type, n, pointer, vector) vstore##n(vector, 0, pointer)

#define BITCAST(type, value) AS_##type(value)
#define AS_i8 as_char
#define AS_u8 as_uchar
#define AS_i16 as_short
#define AS_u16 as_ushort
#define AS_i32 as_int
#define AS_u32 as_uint
#define AS_i64 as_long
#define AS_u64 as_ulong
#define AS_f32 as_float
#define AS_f64 as_double

#define sync_group() barrier(CLK_LOCAL_MEM_FENCE)
#define await_inputs()

INLINE f32 max_f32(f32 a, f32 b) { return a > b || a != a ? a : b; }
INLINE f32 min_f32(f32 a, f32 b) { return a < b || a != a ? a : b; }
INLINE f32 quick_exp2(f32 x) { return exp2(x); }

INLINE f32 from_float16(u16 h) { return vload_half(0, (const half*)&h); }
INLINE u16 to_float16(f32 x) {
    u16 h;
    vstore_half_rte(x, 0, (half*)&h);
    return h;
}
INLINE f32 from_bfloat16(u16 h) { return as_float((u32)h << 16); }
INLINE u16 to_bfloat16(f32 x) {
    u32 bits = as_uint(x);
    return (x != x ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
