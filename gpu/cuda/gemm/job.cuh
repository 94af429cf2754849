// A GEMM's parameters, and the tile of C that a job is. gpu/runtime/gemm_arguments.py packs the structs.

struct alignas(64) TensorMap { char opaque[128]; };
struct TensorMaps { TensorMap a[2], b[2], c[2]; };  // for whole boxes, and for a shorter last one

// Strides are in elements.
struct GemmArguments {
  void* c;
  const void *a, *b;
  long long c_stride_m, c_stride_n, a_stride, b_stride;
  u32* spans;
  int m;
  u32 jobs, fast_tiles, band;
  u32 weights_read_once, zero;
};

// ptxas moves loads down to their use, and arithmetic up past the loads before it, but neither across a branch.
INLINE void keep_order(const GemmArguments& args) {
  __syncwarp();
  if (args.zero) __trap();
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The order is that of Grid.tiles_of in sim/kernel/grid.py: bands of the fast axis, each walked across the slow one.
template <class S> struct Job {
  int first_m, first_n, first_k;

  INLINE Job(const GemmArguments& args, u32 number) {
    first_k = blockIdx.x % S::SPLIT * S::TILES * S::TILE_K;
    // With few rows of A, blocks are short-lived, and two divisions would hold up their first loads.
    if constexpr (S::A::OWN < 8) {  // There is one band, along N.
      constexpr u32 N_TILES = (S::N + S::B::OWN - 1) / S::B::OWN;
      first_m = number / N_TILES * S::A::OWN, first_n = number % N_TILES * S::B::OWN;
      return;
    }
    if (S::A::OWN <= 16 && S::M_FASTEST && args.fast_tiles == 1) {
      first_m = 0, first_n = number * S::B::OWN;
      return;
    }
    u32 slow_tiles = S::M_FASTEST ? (S::N + S::B::OWN - 1) / S::B::OWN : (args.m + S::A::OWN - 1) / S::A::OWN;
    u32 band = number / (args.band * slow_tiles), within = number - band * args.band * slow_tiles;
    u32 height = min(args.band, args.fast_tiles - band * args.band);
    u32 slow = within / height, fast = band * args.band + within - slow * height;
    first_m = (S::M_FASTEST ? fast : slow) * S::A::OWN;
    first_n = (S::M_FASTEST ? slow : fast) * S::B::OWN;
  }
};
