// A block's tile of C, finished from LDS, where any thread can reach a gate's sum, its partner's and the row's squares.
//
// LDS holds, for each of the PARTS that share K in the block and then for each block of a cluster, TILE_M rows of TILE_N
// sums. A gate's sum and its partner's are neighbours. A norm multiplies A by its weight on the way to the product, and
// the sums by 1 / rms here, so a row has one more entry: the sum of its squares.
//
// In fp16, A times the weight could overflow, or lose its digits. So with PRESCALES the block first reads its rows whole,
// to find 1 / rms, and A is multiplied by the power of two just below that.

template <class F> struct FusedTile {
  using In = typename F::In;
  static constexpr bool SUMS_SQUARES = F::NORM && !F::PRESCALES;
  static constexpr int PITCH = F::TILE_N + SUMS_SQUARES, SUMS = F::TILE_M * PITCH;
  static constexpr int PAIRED = F::GATE == NO_GATE ? 1 : 2, COLUMNS = F::TILE_N / PAIRED, ALL_COLUMNS = F::N / PAIRED;
  static constexpr int OUTPUTS = F::TILE_M * COLUMNS;

  struct Addends {
    Addend<typename F::Bias> bias, up_bias;
    Addend<typename F::Residual> residual;
  };

  const FusionArguments& fusion;
  float* sums;
  int first_m, rows_left, first_column;
  u32 thread;                          // among the THREADS that multiply
  Addends early;                       // of this thread's first output
  u32 prescales[(F::TILE_M + 7) / 8];  // for this lane's row in each eight, as a pair of fp16

  INLINE FusedTile(const FusionArguments& fusion, float* sums, int first_m, int m, int first_n, u32 thread)
      : fusion(fusion), sums(sums), first_m(first_m), rows_left(m - first_m), first_column(u32(first_n) / PAIRED), thread(thread) {}

  INLINE static u32 rank() { return blockIdx.x % F::SPLIT; }
  INLINE float& sum(int part, int m, int n) const { return sums[part * SUMS + m * PITCH + n]; }
  INLINE float& squares(int part, int m) const { return sum(part, m, F::TILE_N); }
  INLINE float* inverse_rms() const { return sums + (F::PARTS + (F::SPLIT > 1 ? F::SPLIT : 0)) * SUMS; }
  INLINE float inverse_rms_of(float squares) const { return rsqrtf(squares * (1.f / F::K) + fusion.norm_eps); }

  INLINE static float prescale(float inverse_rms) {
    return fminf(fmaxf(__uint_as_float(__float_as_uint(inverse_rms) & 0x7f800000), 0x1p-24f), 0x1p15f);
  }

  INLINE bool exists(u32 output) const {
    return output < OUTPUTS && int(output / COLUMNS) < rows_left && (ALL_COLUMNS % COLUMNS == 0 || first_column + output % COLUMNS < ALL_COLUMNS);
  }

  INLINE Addends addends_of(u32 output, bool wanted) const {
    long long row = first_m + output / COLUMNS, column = first_column + output % COLUMNS;
    Addends addends;
    addends.bias.load(fusion.bias, column * fusion.bias_stride, wanted);
    if constexpr (PAIRED == 2) addends.up_bias.load(fusion.bias, (column + ALL_COLUMNS) * fusion.bias_stride, wanted);
    addends.residual.load(fusion.residual, row * fusion.residual_stride_m + column * fusion.residual_stride_n, wanted);
    return addends;
  }

  // After the PDL wait, and before any product. Addends that were loaded at the end would add their latency to the kernel's.
  template <class Args, class Barrier> INLINE void start(const Args& args, Barrier meet) {
    early = addends_of(thread, rank() == 0 && exists(thread));
    if constexpr (F::PRESCALES) {
      for (int m = thread / 32; m < F::TILE_M; m += F::THREADS / 32) {
        float total = m < rows_left ? squares_of_row(static_cast<const In*>(args.a) + (first_m + m) * args.a_stride) : 0;
        if (thread % 32 == 0) inverse_rms()[m] = inverse_rms_of(total);
      }
      meet();
#pragma unroll
      for (int eight = 0; 8 * eight < F::TILE_M; eight++) {
        fp16 scale;
        store_rounded(&scale, prescale(inverse_rms()[(8 * eight + thread % 32 / 4) % F::TILE_M]));
        prescales[eight] = scale.bits * 0x10001u;
      }
    }
  }

  // By one warp.
  INLINE float squares_of_row(const In* row) const {
    constexpr int RUN = F::A_PIECE / sizeof(In), AT_ONCE = 4;
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < F::K; first += AT_ONCE * 32 * RUN) {
      Vec<In, RUN> values[AT_ONCE] = {};
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        u32 k = first + (32 * i + thread % 32) * RUN;
        load_global<F::A_PIECE, false, true>(values[i].words, reinterpret_cast<const char*>(row + k), k < F::K);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * RUN; i++) total = fmaf(values[i / RUN][i % RUN], values[i / RUN][i % RUN], total);
    }
#pragma unroll
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
    return total;
  }

  // Two elements of this lane's row in one of the tile's eights, ready for tensor cores.
  INLINE u32 weighted(u32 pair, u32 weights, int eight) const {
    if constexpr (F::PRESCALES) pair = pair_product<In>(pair, prescales[eight]);
    return pair_product<In>(pair, weights);
  }

  template <int COUNT> INLINE static float add_up(const float* first) {
    if constexpr (COUNT == 1) return *first;
    else return add_up<COUNT / 2>(first) + add_up<COUNT - COUNT / 2>(first + COUNT / 2 * SUMS);
  }

  // Once each thread has written its sums. The order of every addition is fixed, so results repeat bit for bit.
  template <class Args, class Barrier, class Epilogue>
  INLINE void finish(const Args& args, u64* mbarrier, Barrier meet, Epilogue epilogue) const {
    meet();
    if constexpr (F::SPLIT == 1) {
      store<F::PARTS>(sums, args, epilogue);
    } else {
      float* by_block = sums + F::PARTS * SUMS;
      wait_for_cluster();  // the first block has started, and its mbarrier is ready
      if (rank() == 0 && thread == 0) expect_bytes(mbarrier, F::SPLIT * SUMS * sizeof(float));
      for (u32 i = thread; i < SUMS; i += F::THREADS) send_to_first_block(by_block + rank() * SUMS + i, add_up<F::PARTS>(sums + i), mbarrier);
      if (rank()) return;
      wait_for_mbarrier(mbarrier, 0);
      store<F::SPLIT>(by_block, args, epilogue);
    }
  }

  template <int COUNT, class Args, class Epilogue> INLINE void store(const float* parts, const Args& args, Epilogue epilogue) const {
    auto store_output = [&](u32 output, const Addends& addends) {
      int m = output / COLUMNS, n = output % COLUMNS;
      const float* row = parts + m * PITCH;
      float value = add_up<COUNT>(row + PAIRED * n), up = PAIRED == 2 ? add_up<COUNT>(row + 2 * n + 1) : 0, scale = 1;
      if constexpr (SUMS_SQUARES) scale = inverse_rms_of(add_up<COUNT>(row + F::TILE_N));
      if constexpr (F::PRESCALES) scale = inverse_rms()[m] / prescale(inverse_rms()[m]);
      value = addends.bias.added_to(scale * value);
      if constexpr (PAIRED == 2) value = activation<F::GATE>(value) * addends.up_bias.added_to(scale * up);
      value = epilogue(first_m + m, first_column + n, addends.residual.added_to(value));
      store_rounded(static_cast<typename F::Out*>(args.c) + (first_m + m) * args.c_stride_m + (first_column + n) * args.c_stride_n, value);
    };
    if (exists(thread)) store_output(thread, early);
    if constexpr (OUTPUTS > F::THREADS) {
#pragma unroll 1
      for (u32 output = thread + F::THREADS; output < least(F::TILE_M, rows_left) * COLUMNS; output += F::THREADS)
        if (exists(output)) store_output(output, addends_of(output, true));
    }
  }
};
