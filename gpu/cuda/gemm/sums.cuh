// A thread's sums, and the ops that add to them.
//
// One factor gives the rows of the tensor cores' instructions, and the other the columns: A and B, or B and A. A warp's
// sums are *quads* of 16 rows by 8 columns. Of each, a lane has two neighbouring columns in rows lane / 4 and 8 more.

template <class S> struct Sums {
  using Rows = Factor<S, typename S::Rows>;
  using Columns = Factor<S, typename S::Columns>;
  static constexpr int STRIPS = Rows::BLOCKS / 2, PIECE_BLOCKS = S::PIECE_COLUMNS / 8, PIECES = Columns::BLOCKS / PIECE_BLOCKS;

  float values[STRIPS][PIECES][4 * PIECE_BLOCKS];  // a piece is what one wgmma adds to
  bool started = false;                            // until then, a wgmma overwrites

  INLINE Sums() {
    if constexpr (!S::WGMMA) each([](float& sum) { sum = 0; });
  }

  INLINE float* quad(int strip, int block) { return values[strip][block / PIECE_BLOCKS] + block % PIECE_BLOCKS * 4; }

  template <class Visit> INLINE void each(Visit visit) {
    repeat<STRIPS>([&](int strip) { repeat<4 * Columns::BLOCKS>([&](int i) { visit(quad(strip, i / 4)[i % 4]); }); });
  }

  // Keeps the compiler from reading the sums before the wait for the wgmmas.
  INLINE void settle() {
    if constexpr (S::WGMMA) each([](float& sum) { asm volatile("" : "+f"(sum)::"memory"); });
  }

  // After a loop over a folded A: every lane gets the sums over all the stretches.
  INLINE void unfold() {
    each([](float& sum) {
      for (int distance = 4 / Columns::FOLDS; distance < 4; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    });
  }

  // Op.MMA, on part R of the rows and part C of the columns. Turning at the end of a strip reuses an operand.
  template <class R, class C> INLINE void mma(const typename Rows::Registers& rows, const typename Columns::Registers& columns) {
    constexpr int BLOCKS = (C::C1 - C::C0) * Columns::CELL_BLOCKS;
    repeat<(R::K1 - R::K0) / 16>([&](int i) {
      repeat<(R::C1 - R::C0) * Rows::CELL_BLOCKS / 2>([&](int j) {
        repeat<BLOCKS>([&](int turn) {
          int step = R::K0 / 16 + i, strip = R::C0 * Rows::CELL_BLOCKS / 2 + j;
          int block = C::C0 * Columns::CELL_BLOCKS + (j % 2 ? BLOCKS - 1 - turn : turn);
          one_mma(quad(strip, block), rows.words[step][2 * strip], rows.words[step][2 * strip + 1], columns.words[step][block]);
        });
      });
    });
  }

  INLINE static void one_mma(float* sums, const u32* upper, const u32* lower, const u32* column) {
#define MMA(type)                                                                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                              \
               : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]));
    if constexpr (same<typename S::Type, bf16>) { MMA("bf16") } else { MMA("f16") }
#undef MMA
  }

  // Op.WGMMA. `from` is a slot in LDS, or registers. The instruction's text depends on its width, so S holds it.
  template <class P, class From> INLINE void wgmma(const Rows& rows, const From& from, const Columns& columns, u32 slot) {
    repeat<(P::K1 - P::K0) / 16>([&](int i) {
      int k = P::K0 + 16 * i;
      repeat<STRIPS * PIECES>([&](int j) {
        int strip = j / PIECES, piece = j % PIECES;
        u64 column = columns.descriptor(slot, piece * S::PIECE_COLUMNS, k);
        if constexpr (same<From, u32>) {
          S::wgmma(values[strip][piece], rows.descriptor(from, 64 * strip, k), column, started || i);
        } else {
          S::wgmma(values[strip][piece], from.words[k / 16][2 * strip], from.words[k / 16][2 * strip + 1], column, started || i);
        }
      });
    });
    started = true;
  }
};
