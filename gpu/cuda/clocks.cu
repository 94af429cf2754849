extern "C" __global__ void pipelens_read_timer(unsigned long long* now) {
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*now));
}
