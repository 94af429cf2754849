// Kernels that the tests put around ours. pipelens_spans.cuh comes before this file.
using Number = unsigned long long;

__device__ void sleep_ns(Number delay) {
  Number start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start)::"memory");
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  while (now - start < delay);
}

// The worst producer that PDL allows: it lets the next kernel start long before it writes.
extern "C" __global__ void late_writer(unsigned short* array, Number count, Number bits, Number delay_ns) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  sleep_ns(delay_ns);
  for (Number i = threadIdx.x; i < count; i += blockDim.x) array[i] = bits;
}

// Span 0 holds `naps` of span 1, each of 20 microseconds. There is room for three.
extern "C" __global__ void napping(unsigned* span_buffer, Number naps) {
  __shared__ pipelens::SpanStore<8> store;
  pipelens::Spans spans(store);
  spans.begin(0);
  for (Number i = 0; i < naps; i++) {
    spans.begin(1);
    sleep_ns(20000);
    spans.end();
  }
  spans.end();
  spans.flush(span_buffer);
}
