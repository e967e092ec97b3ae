// Causal attention. A task is one head of one document, whose queries meet the keys a strip at a time.

#include <stdlib.h>

#include "shared.h"

enum { STRIP = 8 * ROWS };
#define PADDED(count) (CEIL(count, COLUMNS) * COLUMNS)

// Tensors are [tokens, heads, width]. With a `grad_out`, `out` is the queries' gradient, and the keys and values get
// theirs for each head of the queries, as [heads, tokens, width], so that no two tasks write to one place.
typedef struct {
    const float *query, *key, *value, *grad_out;
    float *out, *grad_key, *grad_value;
    long tokens, heads, width, key_heads;
    float scale;
} Attention;

// Leaves zeros from `visible` to `padded`.
static void softmax(float *scores, long visible, long padded, float scale) {
    float most = -INFINITY, total = 0;
    for (long j = visible; j < padded; j++) scores[j] = -INFINITY;
#pragma omp simd reduction(max : most)
    for (long j = 0; j < padded; j++) most = MAX(scores[j], most);
#pragma omp simd reduction(+ : total)
    for (long j = 0; j < padded; j++) total += scores[j] = exponential((scores[j] - most) * scale);
#pragma omp simd
    for (long j = 0; j < padded; j++) scores[j] *= 1 / total;
}

static void softmax_backward(const float *probabilities, float *gradient, long padded, float scale) {
    float mean = 0;
#pragma omp simd reduction(+ : mean)
    for (long j = 0; j < padded; j++) mean = fmaf(probabilities[j], gradient[j], mean);  // not every gcc would fuse it
#pragma omp simd
    for (long j = 0; j < padded; j++) gradient[j] = (gradient[j] - mean) * probabilities[j] * scale;
}

static Matrix transposed(Matrix m) { return (Matrix){m.values, m.columns, m.rows, m.across, m.down}; }

static Line *packed(Matrix m, float *room) {
    pack_floats(&m, 0, m.rows, m.columns, (Line *)room);
    return (Line *)room;
}

static void attend_head(const Attention *a, long start, long length, long head, long part, float *room) {
    long width = a->width, stride = a->heads * width, at = start * stride + head * width;
    long key_stride = a->key_heads * width, key_at = start * key_stride + head / (a->heads / a->key_heads) * width;
    long own = (head * a->tokens + start) * width;
    Matrix key = {a->key + key_at, length, width, key_stride, 1}, value = key;
    value.values = a->value + key_at;
    Line *keys_across = packed(transposed(key), room), *mixed = packed(a->grad_out ? key : value, room + part);
    Line *values_across = a->grad_out ? packed(transposed(value), room + 2 * part) : NULL;
    float *scores = room + 3 * part, *grad_scores = room + 4 * part, *spare = room + 5 * part;
    // The last strip comes first, since it sets all of the gradients that the others add to.
    for (long first = (length - 1) / STRIP * STRIP; first >= 0; first -= STRIP) {
        long seen = MIN(first + STRIP, length), rows = seen - first, padded = PADDED(seen), here = at + first * stride;
        Matrix query = {a->query + here, rows, width, stride, 1}, weights = {scores, rows, seen, padded, 1};
        multiply(&query, keys_across, width, padded, scores, padded, 0);
        for (long i = 0; i < rows; i++) softmax(scores + i * padded, first + i + 1, padded, a->scale);
        if (a->grad_out) {
            Matrix grad_out = {a->grad_out + here, rows, width, stride, 1}, across = transposed(weights);
            multiply(&across, packed(grad_out, spare), rows, width, a->grad_value + own, width, seen < length);
            multiply(&grad_out, values_across, width, padded, grad_scores, padded, 0);
            for (long i = 0; i < rows * padded; i += padded)
                softmax_backward(scores + i, grad_scores + i, padded, a->scale);
            weights.values = across.values = grad_scores;
            multiply(&across, packed(query, spare), rows, width, a->grad_key + own, width, seen < length);
        }
        multiply(&weights, mixed, length, width, a->out + here, stride, 0);
    }
}

// Returns whether there was memory for it.
int attend(const Attention *a, const long *cu_seqlens, long documents, long max_seqlen, int threads) {
    long part = PADDED(max_seqlen) * MAX(PADDED(a->width), STRIP);  // holds any one matrix of a task
    int done = 1;
#pragma omp parallel num_threads(threads) reduction(&& : done)
    {
        float *room = aligned_alloc(sizeof(Line), 6 * part * sizeof(float));
        done = room != NULL;
#pragma omp for collapse(2) schedule(dynamic)
        for (long document = 0; document < documents; document++)
            for (long head = 0; head < a->heads; head++) {
                long start = cu_seqlens[document], length = cu_seqlens[document + 1] - start;
                if (room && length) attend_head(a, start, length, head, part, room);
            }
        free(room);
    }
    return done;
}
