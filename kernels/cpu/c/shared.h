// fp32 kernels for CPUs with AVX2. `avx2.py` compiles and calls them, and `reference.py` says what they compute.

#include <math.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define UNROLLED _Pragma("GCC unroll 16")

// A tile of sums, ROWS by COLUMNS, fills 12 of the 16 registers.
enum { LANES = 8, ROWS = 6, COLUMNS = 2 * LANES };

typedef float Line[COLUMNS];  // of a panel: a right matrix is copied into panels of a tile's width

typedef struct {
    const float *values;
    long rows, columns, down, across;  // the last two are its strides
    const int32_t *codes;              // in place of `values`, 8 to a word
    const float *scales, *levels;
    long affine;
    const uint8_t *scale_codes;  // if the scales are quantized in turn, and `scales` are theirs
    const float *scale_table, *scale_offset;
} Matrix;

#pragma GCC visibility push(hidden)
// Fills panels from the `depth` by `width` values at `start`. The last column pads the last panel.
void pack_floats(const Matrix *w, long start, long depth, long width, Line *panels);
// `x` times the first `width` columns of panels that are `lines` apart. The rows of `out` are `stride` apart.
void multiply(const Matrix *x, Line *panels, long lines, long width, float *out, long stride, int adds);
#pragma GCC visibility pop

// Unlike libm's, it is vectorized in a loop. It is 0 where products with it could be subnormal, which is slow.
static inline float exponential(float x) {
    const float SHIFT = 0x1.8p23f + 127;  // adding it rounds, and leaves a biased exponent in the low bits
    union { float value; uint32_t bits; } power = {x * 1.44269504f + SHIFT};
    float whole = power.value - SHIFT, rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1.f / 5040;
    UNROLLED for (int term = 6, factorial = 720; term >= 0; factorial /= MAX(term, 1), term--)
        series = series * rest + 1.f / factorial;
    power.bits <<= 23;
    return x < -60 ? 0 : x > 88 ? INFINITY : series * power.value;
}
