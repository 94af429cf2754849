// The three ways to share a tile among a block's threads; sim/gemv/layout.py describes the numbers.
//
// Each says where a thread's vectors of one cell lie (a_spot, b_spot), multiplies them, and at the end adds up the
// sums within each warp and hands each to emit(part, row of A, output, sum).

template <int FROM, int TO> INLINE float sum_across_lanes(float value) {
#pragma unroll
  for (int distance = TO / 2; distance >= FROM; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// B stored (N, K): a vector of B runs along K.
template <class S> struct AlongK {
  // A thread with one sum would wait on each multiply-add for the last, so it keeps two chains.
  static constexpr bool TWO_CHAINS = S::OWN_M * S::OWN_ROWS == 1 && S::RUN > 1;
  float sums[S::OWN_M][S::OWN_ROWS] = {}, odd_sum = 0;

  INLINE static int lane() { return thread_index<S>() % S::LANES; }
  INLINE static int group() { return thread_index<S>() / S::LANES; }
  INLINE static int k_of(int pass) { return (pass * S::LANES + lane()) * S::RUN; }
  INLINE static auto a_spot(int index) { return Spot{index % S::OWN_M, k_of(index / S::OWN_M)}; }
  INLINE static auto b_spot(int index) { return Spot{index % S::OWN_ROWS * S::GROUPS + group(), k_of(index / S::OWN_ROWS)}; }

  template <class VectorA, class VectorB> INLINE void multiply(const VectorA* a, const VectorB* b) {
#pragma unroll
    for (int pass = 0; pass < S::PASSES; pass++)
#pragma unroll
      for (int row = 0; row < S::OWN_ROWS; row++)
#pragma unroll
        for (int m = 0; m < S::OWN_M; m++) {
#pragma unroll
          for (int i = 0; i < S::RUN; i++) {
            float& sum = TWO_CHAINS && i % 2 ? odd_sum : sums[m][row];
            sum = fmaf(a[pass * S::OWN_M + m][i], b[pass * S::OWN_ROWS + row][i], sum);
          }
        }
  }

  template <class Emit> INLINE void finish(Emit emit) {
    if constexpr (TWO_CHAINS) sums[0][0] += odd_sum;
#pragma unroll
    for (int i = 0; i < S::OWN_M * S::OWN_ROWS; i++) {
      float& sum = sums[i / S::OWN_ROWS][i % S::OWN_ROWS];
      sum = sum_across_lanes<1, least(S::LANES, 32)>(sum);
    }
    if (lane() % 32) return;
#pragma unroll
    for (int i = 0; i < S::OWN_M * S::OWN_ROWS; i++)
      emit(lane() / 32, i / S::OWN_ROWS, i % S::OWN_ROWS * S::GROUPS + group(), sums[i / S::OWN_ROWS][i % S::OWN_ROWS]);
  }
};

// B stored (K, N): a vector of B holds one k of a thread's outputs.
template <class S> struct AlongN {
  float sums[S::OWN_M][S::OWN_ROWS] = {};

  INLINE static int lane() { return thread_index<S>() / S::GROUPS; }
  INLINE static int group() { return thread_index<S>() % S::GROUPS; }
  INLINE static int k_of(int pass) { return (pass * S::LANES + lane()) * S::RUN; }
  INLINE static auto a_spot(int index) { return Spot{index % S::OWN_M, k_of(index / S::OWN_M)}; }
  INLINE static auto b_spot(int index) { return Spot{group() * S::OWN_ROWS, k_of(index / S::RUN) + index % S::RUN}; }

  template <class VectorA, class VectorB> INLINE void multiply(const VectorA* a, const VectorB* b) {
#pragma unroll
    for (int k = 0; k < S::PASSES * S::RUN; k++)
#pragma unroll
      for (int m = 0; m < S::OWN_M; m++)
#pragma unroll
        for (int row = 0; row < S::OWN_ROWS; row++)
          sums[m][row] = fmaf(a[k / S::RUN * S::OWN_M + m][k % S::RUN], b[k][row], sums[m][row]);
  }

  template <class Emit> INLINE void finish(Emit emit) {
    constexpr int LANES_IN_WARP = S::LANES / S::PARTS;
#pragma unroll
    for (int i = 0; i < S::OWN_M * S::OWN_ROWS; i++) {
      float& sum = sums[i / S::OWN_ROWS][i % S::OWN_ROWS];
      sum = sum_across_lanes<S::GROUPS, 32>(sum);
    }
    if (lane() % LANES_IN_WARP) return;
#pragma unroll
    for (int i = 0; i < S::OWN_M * S::OWN_ROWS; i++)
      emit(lane() / LANES_IN_WARP, i / S::OWN_ROWS, group() * S::OWN_ROWS + i % S::OWN_ROWS, sums[i / S::OWN_ROWS][i % S::OWN_ROWS]);
  }
};

// B stored (N, K), on m16n8k16 instructions. A sum does not depend on which k a fragment's slot stands for, provided
// that A and B agree. So each lane loads 16 contiguous bytes of both and feeds them in as they are, with no shuffle.
template <class S> struct TensorCores {
  static constexpr bool BF16 = same<typename S::A::Type, bf16> || same<typename S::B::Type, bf16>;
  float sums[S::OWN_ROWS][4] = {};

  INLINE static int quad() { return thread_index<S>() % 32 / 4; }
  INLINE static int part() { return thread_index<S>() / 32 % S::PARTS; }
  INLINE static int first_row(int row) { return row * S::GROUPS + thread_index<S>() / 32 / S::PARTS * 8; }
  // A warp's passes are adjacent, so that it asks for both halves of each 128-byte line together.
  INLINE static int k_of(int pass) { return ((part() * S::PASSES + pass) * 4 + thread_index<S>() % 4) * S::RUN; }
  INLINE static auto a_spot(int index) { return Spot{index / S::PASSES * 8 + quad(), k_of(index % S::PASSES)}; }
  INLINE static auto b_spot(int index) { return Spot{first_row(index / S::PASSES) + quad(), k_of(index % S::PASSES)}; }

  template <class Vector> INLINE static u32 pair(const Vector& vector, int i) {
    if constexpr (BF16) return vector.template pair<bf16>(i);
    else return vector.template pair<fp16>(i);
  }

#define MMA(type)                                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                           \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                      \
      : "r"(pair(upper, i)), "r"(S::OWN_M == 2 ? pair(lower, i) : 0), "r"(pair(upper, i + 1)),                      \
        "r"(S::OWN_M == 2 ? pair(lower, i + 1) : 0), "r"(pair(weights, i)), "r"(pair(weights, i + 1)))

  template <class VectorA, class VectorB> INLINE void multiply(const VectorA* a, const VectorB* b) {
#pragma unroll
    for (int pass = 0; pass < S::PASSES; pass++)
#pragma unroll
      for (int i = 0; i < S::RUN / 2; i += 2)
#pragma unroll
        for (int row = 0; row < S::OWN_ROWS; row++) {
          const VectorA &upper = a[pass], &lower = a[(S::OWN_M - 1) * S::PASSES + pass];
          const VectorB& weights = b[row * S::PASSES + pass];
          float* sum = sums[row];
          if constexpr (BF16) MMA("bf16");
          else MMA("f16");
        }
  }

  template <class Emit> INLINE void finish(Emit emit) {
#pragma unroll
    for (int row = 0; row < S::OWN_ROWS; row++)
#pragma unroll
      for (int i = 0; i < 2 * S::OWN_M; i++)
        emit(part(), i / 2 * 8 + quad(), first_row(row) + threadIdx.x % 4 * 2 + i % 2, sums[row][i]);
  }
};
