// What `pipelens calibrate` runs, and the bare read of `pipelens bench`. None of them is a GEMV.

struct Probe {
  const uint4* data;
  u32* out;
  u64 size;     // vectors that may be read
  u32 rounds;
  u32 segment;  // contiguous vectors
  u32 zero;     // which the compiler cannot know
  u32 mode;
};

enum Mode { WAIT = 1, RELEASE_FIRST = 2, RELEASE_LAST = 4, SPIN = 8, SPIN_FIRST = 16, REPEAT = 32 };

INLINE u32 fold(const u32* words) { return words[0] ^ words[1] ^ words[2] ^ words[3]; }

// Reads each byte once, and computes nothing.
extern "C" __global__ void __launch_bounds__(256, 4) bare_read(const Probe p) {
  constexpr int LOADS = 4;
  if (p.mode & RELEASE_FIRST) release_next_kernel();
  u32 vectors[LOADS][4] = {}, folded = 0;
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    u64 index = (u64(blockIdx.x) * LOADS + i) * 256 + threadIdx.x;
    load_global<16, true, true>(vectors[i], reinterpret_cast<const char*>(p.data + index), index < p.size);
  }
#pragma unroll
  for (int i = 0; i < LOADS; i++) folded ^= fold(vectors[i]);
  if (folded & p.zero) *p.out = folded;
}

// Drops `size` vectors from L2 without writing them back, which leaves their contents undefined.
extern "C" __global__ void discard(const Probe p) {
  u64 line = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (8 * line < p.size) asm volatile("discard.global.L2 [%0], 128;" ::"l"(p.data + 8 * line) : "memory");
}

// A block asks for LOADS vectors a thread, waits for them all, and asks again. Each batch is made of segments, one from
// each of several lines, and the next batch continues those lines, or with REPEAT is the same.
template <int LOADS, bool STREAM> INLINE void read_in_rounds(const Probe& p) {
  const uint4* from[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    u32 index = (blockIdx.x * LOADS + i) * blockDim.x + threadIdx.x;
    from[i] = p.data + (u64(index / p.segment) * p.rounds * p.segment + index % p.segment) % p.size;
  }
  u32 offset = 0;
#pragma unroll 1
  for (u32 round = 0; round < p.rounds; round++) {
    u32 vectors[LOADS][4], folded = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) load_global<16, STREAM, false>(vectors[i], reinterpret_cast<const char*>(from[i] + offset), true);
#pragma unroll
    for (int i = 0; i < LOADS; i++) folded ^= fold(vectors[i]);
    offset += (p.mode & REPEAT ? 0 : p.segment) + (folded & p.zero);
    if (blockDim.x > 32 && __syncthreads_or(folded & p.zero)) break;
  }
  if (offset & p.zero) *p.out = offset;
}

#define READ_IN_ROUNDS(loads) \
  extern "C" __global__ void __launch_bounds__(1024, resident_blocks(1024, loads > 2 ? 1 : 2)) rounds_##loads(const Probe p) { read_in_rounds<loads, true>(p); }
READ_IN_ROUNDS(1) READ_IN_ROUNDS(2) READ_IN_ROUNDS(4) READ_IN_ROUNDS(8)
// Ordinary loads, which leave their lines in L2 for the next launch.
extern "C" __global__ void kept_rounds_1(const Probe p) { read_in_rounds<1, false>(p); }
extern "C" __global__ void __launch_bounds__(1024, 1) kept_rounds_4(const Probe p) { read_in_rounds<4, false>(p); }

// A block of 1024 threads reads as fast as it can, past L1. Every block reads the same bytes.
extern "C" __global__ void __launch_bounds__(1024, 1) stream(const Probe p) {
  const uint4* from = p.data + threadIdx.x;
  u32 folded = 0;
#pragma unroll 1
  for (u32 round = 0; round < p.rounds; round++, from += 4 * 1024) {
    uint4 vectors[4];
#pragma unroll
    for (int i = 0; i < 4; i++) vectors[i] = __ldcg(from + i * 1024);
#pragma unroll
    for (int i = 0; i < 4; i++) folded ^= fold(&vectors[i].x);
  }
  if (folded & p.zero) *p.out = folded;
}

// Fills the block's LDS with copies and never waits. Writes the cycles until the last was issued, and until it landed.
extern "C" __global__ void __launch_bounds__(256) flood(const Probe p) {
  extern __shared__ uint4 lds[];
  long long start = clock64();
  for (u32 round = 0; round < p.rounds; round++) {
    const uint4* from = p.data + (u64(round) * gridDim.x + blockIdx.x) * 256 + threadIdx.x;
    copy_async<16>(reinterpret_cast<char*>(lds + round * 256 + threadIdx.x), reinterpret_cast<const char*>(from), true);
  }
  __syncthreads();
  long long issued = clock64();
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  if (threadIdx.x == 0) p.out[2 * blockIdx.x] = issued - start, p.out[2 * blockIdx.x + 1] = clock64() - start;
}

INLINE void spin(u32 cycles) {
  for (u32 start = clock(); u32(clock()) - start < cycles;) {}
}

// The cost of launching blocks that each store one word. Spinning before or after the PDL wait shows which of the
// two paths from one kernel to the next, the launch or the wait, takes how long.
INLINE void launch_only(const Probe& p) {
  if (p.mode & SPIN_FIRST) spin(p.rounds);
  if (p.mode & WAIT) wait_for_previous_kernel();
  if (p.mode & RELEASE_FIRST) release_next_kernel();
  if (p.mode & SPIN) spin(p.rounds);
  if (threadIdx.x == 0) p.out[blockIdx.x] = 0;
  if (p.mode & RELEASE_LAST) release_next_kernel();
}

extern "C" __global__ void launch(const Probe p) { launch_only(p); }

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __cluster_dims__(4, 1, 1) launch_cluster(const Probe p) {
  __shared__ u64 mbarrier;
  __shared__ float values[4];
  announce_to_cluster(&mbarrier);
  wait_for_cluster();
  if (blockIdx.x % 4 == 0 && threadIdx.x == 0) expect_bytes(&mbarrier, sizeof values);
  if (threadIdx.x == 0) send_to_first_block(values + blockIdx.x % 4, 1.f, &mbarrier);
  if (blockIdx.x % 4 == 0) wait_for_mbarrier(&mbarrier, 0);
  launch_only(p);
}

// Like kept_rounds_1, but each warp reads `segment` lines of `size` vectors, a bulk copy each.
extern "C" __global__ void bulk_rounds(const Probe p) {
  __shared__ __align__(128) char lds[32768];
  __shared__ u64 mbarriers[8];
  make_mbarriers(mbarriers, 8);
  u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), line_bytes = 16 * p.size, bytes = line_bytes * p.segment;
  const char* from = reinterpret_cast<const char*>(p.data + u64(blockIdx.x * blockDim.x / 32 + warp) * p.rounds * bytes / 16);
  for (u32 round = 0; round < p.rounds; round++, from += bytes) {
    if (is_elected()) expect_bytes(mbarriers + warp, bytes);
    for (u32 line = 0; line < p.segment; line++)
      if (is_elected()) copy_bulk(lds + warp * bytes + line * line_bytes, from + line * line_bytes, line_bytes, mbarriers + warp);
    wait_for_mbarrier(mbarriers + warp, round % 2);
  }
}
#endif

// The rest time a loop on one SM, and write its cycles and nanoseconds.
template <class Body> INLINE void timed_loop(const Probe& p, Body body) {
  u64 start_ns, end_ns;
  u32 value = p.zero;
  __syncthreads();
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start_ns));
  long long start = clock64();
#pragma unroll 8
  for (u32 round = 0; round < p.rounds; round++) value = body(value);
  __syncthreads();
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(end_ns));
  if (threadIdx.x == 0) p.out[0] = clock64() - start, p.out[1] = end_ns - start_ns, p.out[2] = value;
}

extern "C" __global__ void barriers(const Probe p) {
  timed_loop(p, [](u32 value) { __syncthreads(); return value; });
}

extern "C" __global__ void shuffles(const Probe p) {
  timed_loop(p, [](u32 value) { return threadIdx.x + __shfl_xor_sync(~0u, value, 1); });
}

// With one warp, each load waits for the last; with many, LDS is always busy.
extern "C" __global__ void lds_reads(const Probe p) {
  __shared__ uint4 lds[1024];
  lds[threadIdx.x] = make_uint4(p.zero, p.zero, p.zero, p.zero);
  timed_loop(p, [&](u32 value) {
    u32 words[4];
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(lds + threadIdx.x) + value));
    return words[0];
  });
}

// The rate at which an SM issues instructions.
extern "C" __global__ void multiply_adds(const Probe p) {
  float factor = __uint_as_float(p.zero);
  timed_loop(p, [&](u32 value) {
    float sum = __uint_as_float(value);
#pragma unroll
    for (int i = 0; i < 16; i++) sum = fmaf(sum, factor, factor);
    return __float_as_uint(sum);
  });
}

extern "C" __global__ void tensor_multiplies(const Probe p) {
  float sum[4] = {};
  timed_loop(p, [&](u32) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3};"
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(p.zero));
    return __float_as_uint(sum[0]);
  });
}
