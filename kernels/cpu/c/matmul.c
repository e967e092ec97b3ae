#include <immintrin.h>

#include "shared.h"

// A thread packs a part of the right matrix, which stays in its L2 cache.
enum { DEPTH = 768, PANELS = 6, BLOCK = 64, NESTED_BLOCK = 256 };
enum { TASKS_A_THREAD = 3, TALL_BAND = 256, LOW_BAND = 4 * ROWS };

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    enum { NOWHERE, DROP_X, DROP_MATRIX, DROP_PRODUCT } drop;
    uint32_t salt;
    int32_t threshold;
    const uint32_t *rows, *columns;
} Mask;

static const Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};
static const Ints SHIFTS = {4, 0, 12, 8, 20, 16, 28, 24};  // of the codes in a word

static inline Floats level(const Matrix *w, Ints shifted, Floats zeros) {
    if (w->affine) return __builtin_convertvector(shifted & 15, Floats) - zeros;
    return __builtin_shuffle(((Floats *)w->levels)[0], ((Floats *)w->levels)[1], shifted);
}

static inline float scale(const Matrix *w, unsigned long block) {
    if (!w->scale_codes) return w->scales[block];
    return w->scale_table[w->scale_codes[block]] * w->scales[block / NESTED_BLOCK] + *w->scale_offset;
}

static inline void drop(Mask mask, long row, long column, const float *from, float *to, long count) {
    uint32_t key = mask.rows[row] * mask.salt;
#pragma omp simd
    for (long j = 0; j < count; j++) {
        float value = from[j];
        to[j] = (int32_t)(key * mask.columns[column + j]) > mask.threshold ? value : 0;
    }
}

void pack_floats(const Matrix *w, long start, long depth, long width, Line *panels) {
    long whole = w->across == 1 ? width / COLUMNS * COLUMNS : 0;
    for (long k = 0; k < depth; k++)
        for (long j = 0; j < whole; j += COLUMNS) {
            const float *from = w->values + start + k * w->down + j;
            __builtin_prefetch(from + 8 * w->down);
            UNROLLED for (int half = 0; half < 2; half++)
                ((Floats *)panels[j / COLUMNS * depth + k])[half] = ((Floats *)from)[half];
        }
    for (long j = whole; j < CEIL(width, COLUMNS) * COLUMNS; j += LANES)
        for (long k = 0; k < depth; k++) {
            Floats values = {0};
            UNROLLED for (int lane = 0; lane < LANES; lane++)
                values[lane] = w->values[start + MIN(j + lane, width - 1) * w->across + k * w->down];
            *(Floats *)&panels[j / COLUMNS * depth + k][j % COLUMNS] = values;
        }
}

static void pack_codes_across(const Matrix *w, long start, long depth, long width, Line *panels) {
    for (long k = 0; k < depth; k++)
        for (unsigned long j = 0, at = start + k * w->down; j < width; j += LANES, at += LANES) {
            Floats zeros = _mm256_set1_ps(w->affine ? w->levels[at / BLOCK] : 0);
            Floats values = level(w, w->codes[at / LANES] >> SHIFTS, zeros) * scale(w, at / BLOCK);
            *(Floats *)&panels[j / COLUMNS * depth + k][j % COLUMNS] = values;
        }
}

static void pack_codes_down(const Matrix *w, long start, long depth, long width, Line *panels) {
    for (long j = 0; j < CEIL(width, COLUMNS) * COLUMNS; j += LANES)
        for (long k = 0; k < depth; k += BLOCK) {
            Ints words[BLOCK / LANES];
            Floats scales, zeros;
            for (int lane = 0; lane < LANES; lane++) {
                long at = start + MIN(j + lane, width - 1) * w->across + k;
                scales[lane] = scale(w, at / BLOCK);
                zeros[lane] = w->affine ? w->levels[at / BLOCK] : 0;
                UNROLLED for (int word = 0; word < BLOCK / LANES; word++)
                    words[word][lane] = w->codes[at / LANES + word];
            }
            Line *line = panels + j / COLUMNS * depth + k;
            for (int word = 0; word < BLOCK / LANES; word++)
                UNROLLED for (int code = 0; code < LANES; code++, line++)
                    *(Floats *)&(*line)[j % COLUMNS] = level(w, words[word] >> SHIFTS[code], zeros) * scales;
        }
}

static inline void sum(__m256 sums[ROWS][2], const float *row[ROWS], long across, Line *panel, long depth) {
    _Pragma("GCC unroll 8") for (long k = 0; k < depth; k++)
        UNROLLED for (int i = 0; i < ROWS; i++)
            UNROLLED for (int half = 0; half < 2; half++)
                sums[i][half] += row[i][k * across] * ((Floats *)panel[k])[half];
}

// `columns` are those left before the edge of `out`. Inlined, its loop would run short of registers.
__attribute__((noinline)) static void tile(const Matrix *x, long first, Line *panel, long columns, float *out,
                                           long stride, int adds) {
    long rows = x->rows - first;
    __m256 sums[ROWS][2] = {0};
    const float *row[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) {
        row[i] = x->values + (first + MIN(i, rows - 1)) * x->down;
        __builtin_prefetch(out + i * stride + COLUMNS - 1);
    }
    if (x->across == 1) sum(sums, row, 1, panel, x->columns);  // a known stride takes fewer instructions
    else sum(sums, row, x->across, panel, x->columns);
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int half = 0; half < 2; half++) {
            if (i >= rows) return;
            float *to = out + i * stride + half * LANES;
            if (columns >= COLUMNS) {
                if (adds) sums[i][half] += _mm256_loadu_ps(to);
                _mm256_storeu_ps(to, sums[i][half]);
            } else {
                __m256i inside = (__m256i)(LANE + half * LANES < (int)columns);
                if (adds) sums[i][half] += _mm256_maskload_ps(to, inside);
                _mm256_maskstore_ps(to, inside, sums[i][half]);
            }
        }
}

void multiply(const Matrix *x, Line *panels, long lines, long width, float *out, long stride, int adds) {
    for (long i = 0; i < x->rows; i += ROWS)
        for (long j = 0; j < width; j += COLUMNS)
            tile(x, i, panels + j / COLUMNS * lines, width - j, out + i * stride + j, stride, adds);
}

// A sum is taken in the same order whatever the threads and the other rows are.
void matmul(const Matrix *x, const Matrix *w, float *out, int adds, Mask mask, int threads) {
    long rows = x->rows, columns = w->columns, strip = DEPTH / MIN(DEPTH, w->rows) * PANELS * COLUMNS;
    // Each band of rows packs the same panels again, so bands are low only if threads would otherwise be idle.
    long strips = CEIL(columns, strip), tall = MIN(CEIL(TASKS_A_THREAD * threads, strips), CEIL(rows, TALL_BAND));
    long bands = MAX(tall, MIN(threads / strips, CEIL(rows, LOW_BAND))), band = CEIL(rows, bands * ROWS) * ROWS;
    __auto_type pack = !w->codes ? pack_floats : w->across == 1 ? pack_codes_across : pack_codes_down;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long first = 0; first < rows; first += band)
        for (long left = 0; left < columns; left += strip)
            for (long top = 0; top < w->rows; top += DEPTH) {
                Line panels[PANELS * DEPTH] __attribute__((aligned(64)));
                long depth = MIN(DEPTH, w->rows - top), width = MIN(strip, columns - left);
                pack(w, top * w->down + left * w->across, depth, width, panels);
                for (long k = 0; mask.drop == DROP_MATRIX && k < depth; k++)
                    for (long j = 0; j < width; j += COLUMNS) {
                        float *line = panels[j / COLUMNS * depth + k];
                        drop(mask, top + k, left + j, line, line, MIN(COLUMNS, width - j));
                    }
                for (long i = first; i < MIN(first + band, rows); i += ROWS) {
                    const float *from = x->values + i * x->down + top * x->across;
                    float kept[ROWS * DEPTH], *to = out + i * columns + left;
                    Matrix part = {from, MIN(ROWS, rows - i), depth, x->down, x->across};
                    if (mask.drop == DROP_X) {
                        for (long r = 0; r < part.rows; r++)
                            drop(mask, i + r, top, from + r * x->down, kept + r * depth, depth);
                        part.values = kept, part.down = depth;
                    }
                    multiply(&part, panels, depth, width, to, columns, adds || top);
                    for (long r = 0; mask.drop == DROP_PRODUCT && r < part.rows; r++)
                        drop(mask, i + r, left, to + r * columns, to + r * columns, width);
                }
            }
}
