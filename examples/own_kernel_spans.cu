// Sums each row of a matrix, with a span around each of its two phases.
#include "pipelens_spans.cuh"

enum { SUM, REDUCE };

extern "C" __global__ void row_sums(float* sums, const float* matrix, int columns, unsigned* span_buffer) {
  __shared__ pipelens::SpanStore<4> store;
  __shared__ float by_warp[32];
  pipelens::Spans spans(store);

  spans.begin(SUM);
  float sum = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) sum += matrix[size_t(blockIdx.x) * columns + i];

  spans.next(REDUCE);
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < blockDim.x / 32; warp++) sum += by_warp[warp];
    sums[blockIdx.x] = sum;
  }
  spans.end();
  spans.flush(span_buffer);
}
