#include "shared.h"

void swiglu(const float *gate, const float *up, float *out, long size, int threads) {
#pragma omp parallel for simd schedule(simd : static) num_threads(threads)
    for (long i = 0; i < size; i++) out[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void swiglu_backward(float *gate, float *up, const float *gradient, long size, int threads) {
#pragma omp parallel for simd schedule(simd : static) num_threads(threads)
    for (long i = 0; i < size; i++) {
        float g = gate[i], sigmoid = 1 / (1 + exponential(-g)), scaled = gradient[i] * sigmoid;
        gate[i] = scaled * up[i] * (1 + g * (1 - sigmoid));
        up[i] = scaled * g;
    }
}
