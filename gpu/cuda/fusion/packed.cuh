// A fusion in a kernel for quantised weights and up to 16 rows of A, which give the columns of its MMAs.
// With a gate, the first half of a tile's strips are the gate's and the others up's: see Packed::source.

template <class S, class F> struct FusedJob {
  using A = Factor<S, typename S::A>;
  using B = Factor<S, typename S::B>;
  static constexpr int OWN_K = S::TILE_K / S::K_UNITS;

  FusedTile<F> tile;
  u32* norm_weights;  // in LDS, for the block's share of K, unless A is folded
  u32 k_unit;
  bool keeps_squares;  // every unit along N would find the same ones, so only the first's count
  float squares[A::BLOCKS][4] = {};

  INLINE FusedJob(const GemmArguments& args, const FusionArguments& fusion, char* lds, const A& a, const B& b, u32 k_unit, u32 thread)
      : tile(fusion, reinterpret_cast<float*>(lds + 2 * F::STAGED_K), a.first, args.m, b.first, thread),
        norm_weights(reinterpret_cast<u32*>(lds)),
        k_unit(k_unit),
        keeps_squares(FusedTile<F>::SUMS_SQUARES && b.origin() == 0) {}

  template <class Barrier> INLINE void start(const GemmArguments& args, const A& a, Barrier meet) {
    if constexpr (F::STAGED_K > 0) stage_norm_weights(as_norm_weight(a));
    tile.start(args, meet);
    if constexpr (F::STAGED_K > 0 && !F::PRESCALES) meet();  // With PRESCALES, the warps have just met.
  }

  // The norm's weight is read as an A whose rows are all the same.
  INLINE A as_norm_weight(A a) const { return a.data = static_cast<const u16*>(tile.fusion.norm_weight), a.stride = 0, a; }

  // Of each 16 pairs, a lane needs every fourth. They are stored side by side, so that one load brings them.
  INLINE void stage_norm_weights(const A& weights) const {
    constexpr u32 CHUNKS = F::STAGED_K / 8, AT_ONCE = least(4, (CHUNKS + F::THREADS - 1) / F::THREADS);
#pragma unroll 1
    for (u32 first = tile.thread; first < CHUNKS; first += AT_ONCE * F::THREADS) {
      u32 pairs[AT_ONCE][4];
      repeat<AT_ONCE>([&](int i) { weights.load_chunk(pairs[i], 0, 0, 8 * min(first + i * F::THREADS, CHUNKS - 1)); });
      repeat<AT_ONCE>([&](int i) {
        u32 chunk = first + i * F::THREADS;
        repeat<4>([&](int j) {  // Behind a branch, its load would wait for the others.
          asm volatile(GUARDED("%2", "st.shared.u32 [%0], %1")
                       ::"r"(shared_address(norm_weights) + 4 * (chunk / 4 * 16 + 4 * j + chunk % 4)), "r"(pairs[i][j]), "r"(u32(chunk < CHUNKS)) : "memory");
        });
      });
    }
  }

  // In place, before the MMAs that take this part of A. The diagonal of A times its transpose holds the squares.
  template <class P> INLINE void normalize(typename A::Registers& a, int k_tile) {
    constexpr int FIRST = P::K0 / 16, STEPS = (P::K1 - P::K0) / 16;
    const Words<16>* own = reinterpret_cast<const Words<16>*>(norm_weights) + (k_tile * S::TILE_K + k_unit * OWN_K) / 8 + lane_index() % 4;
    if (F::ALL_SUM_SQUARES || keeps_squares) {
      repeat<STEPS * A::BLOCKS>([&](int i) {
        auto& blocks = a.words[FIRST + i / A::BLOCKS];
        Sums<S>::one_mma(squares[i % A::BLOCKS], blocks[0], blocks[A::BLOCKS - 1], blocks[i % A::BLOCKS]);
      });
    }
    repeat<(FIRST + STEPS + 1) / 2 - FIRST / 2>([&](int i) {
      Words<16> weights = own[4 * (FIRST / 2 + i)];
      repeat<4 * A::BLOCKS>([&](int j) {
        int step = 2 * (FIRST / 2 + i) + j % 4 / 2, block = j / 4;
        if (step >= FIRST && step < FIRST + STEPS) a.words[step][block][j % 2] = tile.weighted(a.words[step][block][j % 2], weights.words[j % 4], block);
      });
    });
  }

  // The same for a folded A, beside which the weight has been loaded into registers.
  template <class P> INLINE void normalize(typename A::Registers& a, const typename A::Registers& weights) {
    repeat<(P::K1 - P::K0) / 16>([&](int i) {
      int step = P::K0 / 16 + i;
      if (A::fold_of(step)) return;
      u32* pairs = a.words[step][0];
      if constexpr (FusedTile<F>::SUMS_SQUARES) Sums<S>::one_mma(squares[0], pairs, pairs, pairs);
      repeat<2>([&](int half) { pairs[half] = tile.weighted(pairs[half], weights.words[step][0][half], 0); });
    });
  }

  template <class Barrier, class Epilogue>
  INLINE void finish(const GemmArguments& args, Sums<S>& sums, const B& b, u64* mbarrier, Barrier meet, Epilogue epilogue) const {
    constexpr u32 HALF = F::TILE_N / 2;
    u32 quad = lane_index() / 4, pair = lane_index() % 4;
    repeat<A::BLOCKS>([&](int block) {
      repeat<4 * Sums<S>::STRIPS>([&](int i) {
        u32 n = b.origin() + B::place(2 * (i / 4)) + quad + i % 4 / 2 * 8;
        u32 m = 8 * block + 2 * pair + i % 2;
        if (m < F::TILE_M) tile.sum(k_unit, m, F::GATE == NO_GATE ? n : n % HALF * 2 + n / HALF) = sums.quad(i / 4, block)[i % 4];
      });
      if constexpr (FusedTile<F>::SUMS_SQUARES) {
        float diagonal = quad % 2 ? squares[block][2 * block + 1] : squares[block][2 * block];
        // A folded row's next stretch is 8 / FOLDS further down the diagonal.
        for (int folds = A::FOLDS / 2; folds; folds /= 2) diagonal += __shfl_down_sync(~0u, diagonal, folds * 36 / A::FOLDS);
        if (keeps_squares && pair == quad / 2 && quad < F::TILE_M) tile.squares(k_unit, 8 * block + quad) = diagonal;
      }
    });
    tile.finish(args, mbarrier, meet, epilogue);
  }
};
