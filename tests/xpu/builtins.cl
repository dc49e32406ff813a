// Stand-ins for the two things that Intel's GPUs have and its OpenCL CPU runtime lacks: DPAS and 2D block I/O.
// cpu_runtime.py defines REPORT and adds one small function for each built-in that a kernel calls.
//
// Where each behaviour was read:
// [block]  cl_intel_subgroup_2d_block_io 1.1.0, in KhronosGroup/OpenCL-Docs
// [spirv]  SPV_INTEL_2d_block_io, in KhronosGroup/SPIRV-Registry
// [dpas]   cl_intel_subgroup_matrix_multiply_accumulate and its _tf32 sibling, in KhronosGroup/OpenCL-Docs
// [triton] TritonGENToLLVMPass.cpp, in intel/intel-xpu-backend-for-triton

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// A copy at every call would make a kernel take minutes to build.
#define NOINLINE __attribute__((noinline))
#define LANES 16
#define LARGEST (1 << 24)

enum Operation { READ, READ_TRANSPOSE, READ_TRANSFORM, WRITE, PREFETCH };

// The first restriction of [block] that an access breaks, as an index into RULES in cpu_runtime.py, or -1.
// `skipped` is how many bytes the compiler has added to the width, to make up for an unaligned base.
static int broken_rule(int skipped, int width, int height, int pitch, int x, int size) {
    // Intel's own run-time assertions judge the width before that correction. [triton, main: create2DBlockAsserts]
    if (width - skipped < 64 || width > LARGEST) return 0;
    if (width % max(4, size) || skipped % max(4, size)) return 1;
    if (height < 1 || height > LARGEST) return 2;
    // The upper limit is in those assertions, and not in [block].
    if (pitch < width - skipped || pitch > LARGEST) return 3;
    if (pitch % 16) return 4;
    if (x * size % 4) return 5;
    return -1;
}

// One lane's share of `blocks` adjacent blocks of rows x cols elements. `data` holds `pack` elements in each entry.
NOINLINE void block_io(
    int operation, int size, int rows, int cols, int blocks, int pack,
    ulong base, int width, int height, int pitch, int left, int top, private uchar *data
) {
    // The base must be aligned to 64 bytes. [block] For every access, 3.6 clears its low six bits, and adds them to the
    // width and to x. [triton, v3.6.0: computeAlignedBasePtrWidthAndOffset] 3.3 only adds them, and only for reads,
    // so the rest is done here. [triton, v3.3.0b1]
    int skipped = base % 64;
    if (operation >= WRITE) width += skipped, left += skipped / size;
    int rule = broken_rule(skipped, width, height, pitch, left, size);
    if (rule >= 0) {
        vstore8((long8)(1, operation, skipped, width - skipped, height, pitch, left, size), rule, REPORT);
        return;
    }
    if (operation == PREFETCH) return;

    // A block is transposed or packed first, and its elements then go to the lanes in turn. [spirv: Mapping Block Data]
    int stacked = 4 / size;
    for (int i = 0; i < rows * cols * blocks / LANES; i++) {
        int index = (i / pack * LANES + get_sub_group_local_id()) * pack + i % pack, within = index % (rows * cols);
        int x = within % cols, y = within / cols;
        if (operation == READ_TRANSPOSE) x = within / rows, y = within % rows;
        if (operation == READ_TRANSFORM) {
            x = within / stacked % cols, y = within / (cols * stacked) * stacked + within % stacked;
        }
        x += left + index / (rows * cols) * cols, y += top;

        // Out of bounds, a read gives zero and a write is dropped. [spirv: Out-of-Bounds Behavior]
        bool inside = x >= 0 && x < width / size && y >= 0 && y < height;
        global uchar *element = (global uchar *)(base - skipped + (long)y * pitch + x * size);
        for (int byte = 0; byte < size; byte++) {
            if (operation != WRITE) data[i * size + byte] = inside ? element[byte] : 0;
            else if (inside) element[byte] = data[i * size + byte];
        }
    }
}

// c += a x b, for 8 rows. A lane holds one column of b and of c, and a's rows lie across the lanes. [dpas]
#define DPAS(name, A, B, C, K, a_element, b_element) \
    NOINLINE C name(A a, B b, C c) { \
        _Pragma("unroll") for (int m = 0; m < 8; m++) \
            _Pragma("unroll") for (int k = 0; k < K; k++) c[m] += a_element * b_element; \
        return c; \
    }
#define BF16(bits) as_float((uint)(ushort)(bits) << 16)
// Only 10 bits of the mantissa are used.
#define TF32(value) as_float(as_uint(value) & 0xffffe000)

#define DPAS_bf16(name) DPAS(name, short8, int8, float8, 16, sub_group_broadcast(BF16(a[m]), k), BF16(as_short16(b)[k]))
#define DPAS_f16(name) DPAS(name, short8, int8, float8, 16, \
    sub_group_broadcast((float)as_half8(a)[m], k), (float)as_half16(b)[k])
#define DPAS_i8(name) DPAS(name, short8, int8, int8, 32, \
    as_char4(sub_group_broadcast((int)a[m], k / 2))[k % 2], as_char4(b[k / 4])[k % 4])
// The first 8 lanes hold a's even rows, and the others its odd rows.
#define DPAS_tf32(name) DPAS(name, float4, float8, float8, 8, \
    sub_group_broadcast(TF32(a[m / 2]), m % 2 * 8 + k), TF32(b[k]))
