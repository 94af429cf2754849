// Quantised weights: the ops that move their codes and scales, and the one that makes tensor cores' rows of them.
//
// sim/gemv/packing.py describes strips and records. A tile lies in LDS as it does in memory, strip by strip. The parts
// that frags, loads into registers and dequantising take are counted within a warp's own share of the tile's K.

struct e8m0 { u8 bits; };  // 2 to the power of bits - 127
enum Format { INT4, INT8, FP8_BLOCK, MXFP4 };

// The codes or the scales.
template <class S, class F> struct Packed {
  using Rows = Factor<S, typename S::B>;
  static constexpr bool IS_CODES = same<F, typename S::Codes>;
  static constexpr int ALL_STRIPS = (S::N + 15) / 16, TILE_STRIPS = S::B::OWN / 16, OWN_STRIPS = Rows::BLOCKS / 2;
  static constexpr int TILE_RECORDS = S::TILE_K / F::RECORD_K, OWN_RECORDS = TILE_RECORDS / S::K_UNITS;
  static constexpr int LANE_BYTES = F::RECORD_BYTES * F::SHARING_LANES / 32;
  // With a gate, a tile has half of its strips from the gate's weights, and then their partners from up's.
  static constexpr int UP_STRIPS = up_rows<typename S::B> / 16;
  // Beside a folded A, a lane needs only the scales of its own stretch, unless they come with zeros.
  using A = Factor<S, typename S::A>;
  static constexpr bool FOLDED = A::FOLDS > 1 && !IS_CODES && !S::ZEROS;

  // The record, of those in registers, that serves a step.
  INLINE static constexpr int record_of(int step) { return 16 * (FOLDED ? A::holder_of(step) : step) / F::RECORD_K; }

  struct Registers { u32 words[OWN_STRIPS][OWN_RECORDS][(LANE_BYTES + 3) / 4]; };

  const TensorMap& map;
  const char* data;
  const Rows& rows;
  u32 k_unit;
  u32 strips_before;  // where `data` starts in the map, which may span a stack of experts

  INLINE u32 first_in_map() const { return strips_before + u32(rows.first) / 16; }

  INLINE u32 first_of_gate() const { return u32(rows.first) / 32; }

  INLINE int first_record(int tile) const { return u32(rows.first_k) / F::RECORD_K + tile * TILE_RECORDS; }

  // Any strip will do past the last. Past the end of K there must be zeros, which make weights of zero.
  struct Source { const char* address; bool exists; };

  INLINE Source source(int tile, u32 strip, u32 record) const {
    int along = first_record(tile) + record, down = u32(rows.first) / 16 + strip;
    bool exists = !S::RAGGED_K || along < F::RECORDS;
    if (ALL_STRIPS % TILE_STRIPS || S::A::SHARERS > 1) down = min(down, ALL_STRIPS - 1);
    if constexpr (UP_STRIPS > 0) down = min(first_of_gate() + strip % (TILE_STRIPS / 2), UP_STRIPS - 1) + strip / (TILE_STRIPS / 2) * UP_STRIPS;
    return {data + (u64(down) * F::RECORDS + (exists ? along : 0)) * F::RECORD_BYTES, exists};
  }

  // The first record of a tile that this lane reads.
  INLINE u32 own_record() const { return k_unit * OWN_RECORDS + (FOLDED ? A::own_fold() * A::STRETCH / F::RECORD_K : 0); }

  // visit(words, strip of the tile, record past `own_record`), for what this warp holds of a part.
  template <class P, class Visit> INLINE void for_own(Registers& to, Visit visit) const {
    repeat<(P::K1 - P::K0) / F::RECORD_K>([&](int i) {
      repeat<OWN_STRIPS>([&](int strip) {
        int record = P::K0 / F::RECORD_K + i;
        if (record_of(record * F::RECORD_K / 16) != record) return;
        visit(to.words[strip][record], rows.origin() / 16 + Rows::place(2 * strip) / 16, record);
      });
    });
  }

  INLINE static u32 lane_offset() { return lane_index() / F::SHARING_LANES * LANE_BYTES; }

  // Op.LOAD_REG. Scales are not streamed, since L2 would drop their line before other warps had read the rest of it.
  // Past the end of K, the guard keeps an address from being used.
  template <class P> INLINE void load(Registers& to, int tile) const {
    for_own<P>(to, [&](u32* words, u32 strip, u32 record) {
      const char* of_tile = opaque(source(0, strip, own_record()).address + lane_offset() + u64(u32(tile)) * (TILE_RECORDS * F::RECORD_BYTES));
      bool exists = !S::RAGGED_K || tile * TILE_RECORDS + int(record) < F::RECORDS - first_record(0) - int(own_record());
      repeat<(LANE_BYTES + 3) / 4>([&](int i) { words[i] = 0; });
      load_global<LANE_BYTES, IS_CODES, S::RAGGED_K>(words, of_tile + record * F::RECORD_BYTES, exists);
    });
  }

  // Op.FRAG.
  template <class P> INLINE void frag(Registers& to, u32 slot) const {
    for_own<P>(to, [&](u32* words, u32 strip, u32 record) {
      u32 at = slot + lane_offset() + (strip * TILE_RECORDS + own_record() + record) * F::RECORD_BYTES;
      if constexpr (LANE_BYTES == 16)
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(at) : "memory");
      if constexpr (LANE_BYTES == 8) asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(at) : "memory");
      if constexpr (LANE_BYTES == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(at) : "memory");
      if constexpr (LANE_BYTES == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(at) : "memory");
    });
  }

  // Op.LOAD_LDS. Like a bulk load, it brings a whole tile.
  template <class, int THREADS> INLINE void copy(u32 slot, int tile, u32 thread) const {
    constexpr int RECORD = F::RECORD_BYTES / 16, STRIP = TILE_RECORDS * RECORD, COUNT = TILE_STRIPS * STRIP;
    repeat<(COUNT + THREADS - 1) / THREADS>([&](int round) {
      u32 piece = thread + round * THREADS;
      Source from = source(tile, piece / STRIP, piece % STRIP / RECORD);
      if (COUNT % THREADS == 0 || piece < COUNT) copy_async<16>(slot + 16 * piece, from.address + piece % RECORD * 16, from.exists);
    });
  }

  // Op.LOAD_BULK. The map's axes are a record's bytes, a strip's records, and the strips. A gate's has one more: the halves.
  template <class> INLINE void bulk(u32 slot, int tile, Phase landed, bool read_once) const {
#define LOAD_TILE(rank, corner, strip, options, more)                                                                   \
  asm volatile("cp.async.bulk.tensor." rank "." BULK_TARGET ".global.mbarrier::complete_tx::bytes" options " [%0], [%1, " corner "], [%4]" more ";" \
               ::"r"(slot), "l"(&map), "r"(first_record(tile)), "r"(strip), "r"(landed.address), "l"(evict_first()) : "memory");
#define LOAD_HINTED(rank, corner, strip) \
  if (read_once) { LOAD_TILE(rank, corner, strip, ".L2::cache_hint", ", %5") } else { LOAD_TILE(rank, corner, strip, "", "") }
    if constexpr (UP_STRIPS > 0) { LOAD_HINTED("4d", "{0, %2, %3, 0}", first_of_gate()) }
    else { LOAD_HINTED("3d", "{0, %2, %3}", first_in_map()) }
#undef LOAD_HINTED
#undef LOAD_TILE
  }

  // Without a map, a strip at a time.
  INLINE void prefetch_first(int tiles) const {
    int records = min(tiles * TILE_RECORDS, F::RECORDS - first_record(0));
    if (records > 0) repeat<TILE_STRIPS>([&](int strip) { prefetch_to_l2(source(0, strip, 0).address, records * F::RECORD_BYTES); });
  }

  template <class> INLINE void prefetch(int tile) const {
    if constexpr (UP_STRIPS > 0)
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, 0}];"
                   ::"l"(&map), "r"(first_record(tile)), "r"(first_of_gate()) : "memory");
    else
      asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {0, %1, %2}];"
                   ::"l"(&map), "r"(first_record(tile)), "r"(first_in_map()) : "memory");
  }
};

// Arithmetic on pairs of 16-bit values. Before Hopper, bf16 has only the fused instruction.
template <class T> struct Pairs {
  static constexpr u32 ONE = same<T, bf16> ? 0x3f803f80 : 0x3c003c00, SIGNS = 0x80008000;

  INLINE static u32 fused(u32 x, u32 y, u32 z) {
    if constexpr (same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
    return x;
  }

  INLINE static u32 product(u32 x, u32 y) { return fused(x, y, SIGNS); }
  INLINE static u32 difference(u32 x, u32 y) { return fused(x, ONE, y ^ SIGNS); }
};

// Op.DEQUANTIZE. A code becomes a 16-bit value exactly. Its product with the scale is then rounded to A's type, either
// directly or by way of fp32. But with SCALES_SUMS the weights stay a value and a scale, and the MMAs of a group add up
// the values first. sim/kernel/dequantizing.py chooses, by counting these instructions.
template <class S> struct Dequantizer {
  using Codes = Packed<S, typename S::Codes>;
  using Scales = Packed<S, typename S::Scales>;
  using Type = typename S::Type;
  using Scale = typename S::Scale;
  using Exact = typename S::Exact;
  static constexpr int RECORD_STEPS = S::Codes::RECORD_K / 16;
  // A power of two in which the lowest bit counts one, so that an integer can be set into it.
  static constexpr u32 BASE = same<Exact, bf16> ? 0x43004300 : 0x64006400;

  static constexpr bool SCALES_IN_BF16 = same<Scale, bf16> || same<Scale, e8m0>;

  struct Registers : Codes::Rows::Registers { float scales[S::TILE_K / 16][Codes::OWN_STRIPS][2]; };

  INLINE static u32 shifted(u32 word, int left) { return left < 0 ? word >> -left : word << left; }

  // Pair number `pair` of a step, less the zero.
  INLINE static u32 exact(const u32* words, int step, int pair, u32 zero) {
    if constexpr (S::FORMAT == INT4) {
      u32 biased;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(biased) : "r"(words[step] >> 4 * pair), "n"(BASE));
      return Pairs<Exact>::difference(biased, BASE + zero * 0x10001);
    } else if constexpr (S::FORMAT == INT8) {
      u32 biased = __byte_perm(words[2 * step + pair / 2], BASE, pair % 2 ? 0x5352 : 0x5150);
      return Pairs<Exact>::difference(biased, BASE + zero * 0x10001);
    } else if constexpr (S::FORMAT == FP8_BLOCK) {
      return widen_fp8_pair(u16(words[2 * step + pair / 2] >> pair % 2 * 16));
    } else {  // As the lowest bits of bf16's exponent and the highest of its fraction, a code is 2^126 times too small.
      u32 sign = shifted(words[step], pair < 2 ? 2 + pair : pair - 2), magnitude = shifted(words[step], 6 - 3 * pair);
      return Pairs<bf16>::product((sign & 0x80008000) | (magnitude & 0x01c001c0), 0x7e807e80);
    }
  }

  // Field number `field` of a lane's scales and zeros, in both halves of a word unless it fills one.
  INLINE static u32 field(const u32* words, int number) {
    if constexpr (same<Scale, fp32>) return words[number];
    else if constexpr (same<Scale, e8m0>) return max(__byte_perm(words[0], 0, number ? 0x4141 : 0x4040) << 7, 0x00400040u);  // as bf16
    else return __byte_perm(words[number / 2], 0, number % 2 ? 0x3232 : 0x1010);
  }

  INLINE static float widened(u32 scale) {
    return same<Scale, fp32> ? __uint_as_float(scale) : SCALES_IN_BF16 ? __uint_as_float(scale << 16) : low_half(scale);
  }

  // No code has more digits than bf16 holds.
  INLINE static u32 unscaled(u32 values) {
    Vec<Exact, 2> both{{values}};
    if constexpr (same<Exact, Type>) return values;
    else if constexpr (same<Type, bf16>) return __byte_perm(__float_as_uint(both[0]), __float_as_uint(both[1]), 0x7632);
    else return rounded_pair<Type>(both[0], both[1]);
  }

  INLINE static u32 scaled(u32 values, u32 scale) {
    if constexpr (same<Exact, Type> && (same<Type, bf16> ? SCALES_IN_BF16 : same<Scale, fp16>)) return Pairs<Type>::product(values, scale);
    float wide = widened(scale);
    if constexpr (S::FORMAT == INT4 && same<Type, bf16> && same<Scale, fp16>) {
      // The scale's last three bits times a code fit in bf16, so the sum is still rounded only once.
      u32 bits = __float_as_uint(wide), rest = __float_as_uint(wide - __uint_as_float(bits & 0xffff0000));
      return Pairs<bf16>::fused(values, __byte_perm(bits, 0, 0x3232), Pairs<bf16>::product(values, __byte_perm(rest, 0, 0x3232)));
    }
    Vec<Exact, 2> both{{values}};
    return rounded_pair<Type>(both[0] * wide, both[1] * wide);
  }

  template <class P>
  INLINE static void run(Registers& to, const typename Codes::Registers& codes, const typename Scales::Registers& scales) {
    repeat<(P::K1 - P::K0) / 16>([&](int i) {
      repeat<4 * Codes::OWN_STRIPS>([&](int j) {
        int step = P::K0 / 16 + i, strip = j / 4, pair = j % 4, row = pair % 2;
        const u32* entries = scales.words[strip][Scales::record_of(step)];
        u32 zero = S::ZEROS ? field(entries, 2 * row + 1) & 0xffff : S::FORMAT == INT4 ? 8 : 128;
        u32 values = exact(codes.words[strip][step / RECORD_STEPS], step % RECORD_STEPS, pair, zero);
        u32& weights = to.words[step][2 * strip + row][pair / 2];
        u32 scale = field(entries, S::ZEROS ? 2 * row : row);
        weights = S::SCALES_SUMS ? unscaled(values) : scaled(values, scale);
        if constexpr (S::SCALES_SUMS) to.scales[step][strip][row] = widened(scale);
        if constexpr (S::WGMMA) asm volatile("" : "+r"(weights));  // keeps this before the wgmmas' fence
      });
    });
  }

  // Op.MMA with SCALES_SUMS. A group's sums are scaled where it ends, or where the part or a folded A's stretch does.
  template <class P> INLINE static void mma(Sums<S>& sums, const Registers& rows, const typename Sums<S>::Columns::Registers& columns) {
    using A = typename Sums<S>::Columns;
    constexpr int BLOCKS = A::BLOCKS, QUADS = Codes::OWN_STRIPS * BLOCKS;
    float of_group[QUADS][4] = {};
    repeat<(P::K1 - P::K0) / 16>([&](int i) {
      repeat<QUADS>([&](int quad) {
        int step = P::K0 / 16 + i, end = 16 * (step + 1), strip = quad / BLOCKS, block = quad % BLOCKS;
        Sums<S>::one_mma(of_group[quad], rows.words[step][2 * strip], rows.words[step][2 * strip + 1], columns.words[A::holder_of(step)][block]);
        if (end % least(S::Scales::RECORD_K, A::STRETCH) && end < P::K1) return;
        repeat<4>([&](int j) {
          float& sum = sums.quad(strip, block)[j];
          float scale = rows.scales[step][strip][j / 2];
          if constexpr (A::FOLDS == 1) sum = fmaf(of_group[quad][j], scale, sum);
          else if (j % 2 < S::A::OWN)
            asm(GUARDED("%3", "fma.rn.f32 %0, %1, %2, %0") : "+f"(sum) : "f"(of_group[quad][j]), "f"(scale), "r"(u32(A::own_fold() == A::fold_of(step))));
          of_group[quad][j] = 0;
        });
      });
    });
  }
};

// Where K_UNITS warps or warpgroups share K, the first of each such set gets the sums of all, in a fixed order.
// `thread` counts within the first units, which are MULTIPLYING_THREADS in all.
template <class S, class Barrier> INLINE void add_up_in_block(Sums<S>& sums, u32 partials, u32 k_unit, u32 thread, Barrier meet) {
  constexpr int BLOCKS = Sums<S>::Columns::BLOCKS, QUADS = Sums<S>::STRIPS * BLOCKS;
  auto place = [&](u32 sender, int i) { return partials + ((sender * QUADS + i) * S::MULTIPLYING_THREADS + thread) * 16; };
  if (k_unit) {
    repeat<QUADS>([&](int i) {
      float* quad = sums.quad(i / BLOCKS, i % BLOCKS);
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                   ::"r"(place(k_unit - 1, i)), "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]) : "memory");
    });
  }
  meet();
  if (k_unit) return;
  repeat<QUADS>([&](int i) {
    repeat<S::K_UNITS - 1>([&](int sender) {
      float part[4];
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]) : "r"(place(sender, i)) : "memory");
      repeat<4>([&](int j) { sums.quad(i / BLOCKS, i % BLOCKS)[j] += part[j]; });
    });
  });
}
