// One factor's tiles: how they lie in LDS and in registers, and the ops that move them.
//
// A factor's *own* axis is M or N. In memory a tile is LINES lines of WIDTH contiguous elements. In LDS it is cut into
// panels of PANEL elements a line, whose 16-byte chunks are swizzled as TMA and wgmma expect. In registers it is
// *blocks* of eight along its own axis: for each step of 16 in K, two registers hold a block as tensor cores take it.
//
// With quantised weights, an A of fewer than eight rows is *folded*. Every 128 of K are cut into FOLDS stretches, which
// lie side by side in the block's eight lines, so the registers of the first stretch's steps hold them all. An MMA then
// gives its step's sums in the columns of that step's stretch, and nonsense in the others, which is never added up.

// A part of a tile: K from K0 to K1, and cells C0 to C1 of the own axis.
template <int K0_, int K1_, int C0_, int C1_> struct Part { static constexpr int K0 = K0_, K1 = K1_, C0 = C0_, C1 = C1_; };

INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Keeps the compiler from taking an address apart, and keeping a copy for each offset from it.
INLINE const char* opaque(const char* address) {
  asm("" : "+l"(address));
  return address;
}

template <class S, class F> struct Factor {
  static constexpr int LINES = F::K_MAJOR ? F::OWN : S::TILE_K, WIDTH = F::K_MAJOR ? S::TILE_K : F::OWN;
  static constexpr int PITCH = 2 * F::PANEL, PANEL_BYTES = LINES * PITCH, CELL = F::OWN / F::CELLS;
  // Of a warpgroup's rows, each warp has 16 in every 64.
  static constexpr bool INTERLEAVED = S::WGMMA && F::GIVES_ROWS;
  // A lane's sums have two columns, and both are of one stretch. So a single row is held twice.
  static constexpr int FOLDS = F::OWN <= 2 ? 4 : F::OWN == 4 ? 2 : 1, STRETCH = 128 / FOLDS;
  static constexpr int CELL_BLOCKS = FOLDS > 1 ? 1 : CELL / F::UNITS / (INTERLEAVED ? 32 : 8), BLOCKS = F::CELLS * CELL_BLOCKS;

  // The stretch that a step is in, the step whose registers hold it, and the stretch that this lane's sums are of.
  INLINE static constexpr int fold_of(int step) { return step % 8 / (8 / FOLDS); }
  INLINE static constexpr int holder_of(int step) { return step - fold_of(step) * (8 / FOLDS); }
  INLINE static u32 own_fold() { return lane_index() % 4 / (4 / FOLDS); }

  template <class P> struct Box {
    static constexpr int LINE = F::K_MAJOR ? P::C0 * CELL : P::K0, COLUMN = F::K_MAJOR ? P::K0 : P::C0 * CELL;
    static constexpr int LINES = F::K_MAJOR ? (P::C1 - P::C0) * CELL : P::K1 - P::K0;
    static constexpr int WIDTH = F::K_MAJOR ? P::K1 - P::K0 : (P::C1 - P::C0) * CELL;
  };

  struct Registers { u32 words[S::TILE_K / 16][BLOCKS][2]; };
  template <int THREADS> struct Staging {
    static constexpr int ROUNDS = (LINES * WIDTH / 8 / F::STAGING_CELLS + THREADS - 1) / THREADS;
    u32 chunks[F::STAGING_CELLS][ROUNDS][4];
  };

  const TensorMap* maps;  // for whole boxes, and for the last
  const u16* data;
  long long stride;
  int first, extent, first_k;  // the job's place along the own axis, that axis's whole size, and its place in K
  u32 unit_origin;             // where this warp's, or warpgroup's, part of each cell starts

  INLINE u32 origin() const { return unit_origin + (INTERLEAVED ? threadIdx.x / 32 % 4 * 16 : 0); }

  // From the origin to a block.
  INLINE static constexpr int place(int block) {
    int within = block % CELL_BLOCKS;
    return block / CELL_BLOCKS * CELL + (INTERLEAVED ? within / 2 * 64 + within % 2 * 8 : within * 8);
  }

  // The swizzle depends on the line's place among eight, which is given apart so that the compiler sees it.
  INLINE static u32 offset(u32 eights, u32 line, u32 column) {
    u32 chunk = column % F::PANEL / 8 ^ line * PITCH / 128 % (F::PANEL / 8);
    return column / F::PANEL * PANEL_BYTES + (eights + line) * PITCH + chunk * 16 + column % 8 * 2;
  }

  INLINE static u32 offset(u32 line, u32 column) { return offset(line / 8 * 8, line % 8, column); }

  // What lies past the own axis's end only reaches parts of C that are not stored, so any valid address will do,
  // which takes fewer registers than a guard. It wraps round, since all SMs asking for the last line would queue for it.
  // Past the end of K there must be zeros.
  struct Source { const char* address; bool exists; };

  template <int ELEMENTS> INLINE Source source(int tile, int line, int column) const {
    int k = first_k + tile * S::TILE_K + (F::K_MAJOR ? column : line);
    bool exists = !S::RAGGED_K || k < S::K;
    int own = first + (F::K_MAJOR ? line : column);
    if (own >= extent) own = min(own - extent, extent - (F::K_MAJOR ? 1 : ELEMENTS));
    if (!exists) k = 0;
    return {reinterpret_cast<const char*>(data + (F::K_MAJOR ? own * stride + k : k * stride + own)), exists};
  }

  // Eight contiguous elements, in pieces as wide as alignment allows.
  INLINE void load_chunk(u32* to, int tile, int line, int column) const {
    constexpr int ELEMENTS = F::PIECE / 2;
    repeat<4>([&](int i) { to[i] = 0; });
    repeat<8 / ELEMENTS>([&](int i) {
      Source from = source<ELEMENTS>(tile, line, column + i * ELEMENTS);
      u32 half = 0;
      load_global<F::PIECE, false, true>(ELEMENTS == 1 ? &half : to + i * ELEMENTS / 2, from.address, from.exists);
      if constexpr (ELEMENTS == 1) to[i / 2] |= half << i % 2 * 16;
    });
  }

  INLINE static void store_chunk(u32 address, const u32* from) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
  }

  // A role's threads share a part's runs of ELEMENTS in the order of memory: visit(round, line, column).
  template <class P, int THREADS, int ELEMENTS, class Visit> INLINE static void share(u32 thread, Visit visit) {
    constexpr int RUNS = Box<P>::WIDTH / ELEMENTS, COUNT = Box<P>::LINES * RUNS;
    repeat<(COUNT + THREADS - 1) / THREADS>([&](int round) {
      u32 index = thread + round * THREADS;
      u32 line = THREADS % RUNS ? index / RUNS : thread / RUNS + round * (THREADS / RUNS);
      u32 run = THREADS % RUNS ? index % RUNS : thread % RUNS;
      if (COUNT % THREADS == 0 || index < COUNT) visit(round, Box<P>::LINE + line, Box<P>::COLUMN + run * ELEMENTS);
    });
  }

  // Op.LOAD_LDS. No asynchronous copy is as narrow as one element, so such rows go through registers.
  template <class P, int THREADS> INLINE void copy(u32 slot, int tile, u32 thread) const {
    constexpr int ELEMENTS = F::PIECE == 2 ? 8 : F::PIECE / 2;
    share<P, THREADS, ELEMENTS>(thread, [&](int, u32 line, u32 column) {
      u32 to = slot + offset(line, column);
      if constexpr (F::PIECE == 2) {
        u32 chunk[4];
        load_chunk(chunk, tile, line, column);
        store_chunk(to, chunk);
      } else {
        Source from = source<ELEMENTS>(tile, line, column);
        copy_async<F::PIECE>(to, from.address, from.exists);
      }
    });
  }

  // Op.LOAD_REG on the way to LDS, and Op.STORE_LDS. P is staging cell number AT.
  template <class P, int AT, int THREADS> INLINE void stage(Staging<THREADS>& to, int tile, u32 thread) const {
    share<P, THREADS, 8>(thread, [&](int round, u32 line, u32 column) { load_chunk(to.chunks[AT][round], tile, line, column); });
  }

  template <class P, int AT, int THREADS> INLINE void store(u32 slot, const Staging<THREADS>& from, u32 thread) const {
    share<P, THREADS, 8>(thread, [&](int round, u32 line, u32 column) { store_chunk(slot + offset(line, column), from.chunks[AT][round]); });
  }

  // The boxes of a part that this block fetches: visit(offset in LDS, map, column in memory, line in memory).
  // TMA would fill what lies past the own axis's end with zeros, but takes some 15 ns for each such line. So boxes out
  // there are left out, and the one that holds the last line has a map of its own, with a shorter box.
  template <class P, class Visit> INLINE void boxes(int tile, Visit visit) const {
    constexpr int OWN_LINES = Box<P>::LINES / F::SHARERS;
    int k = first_k + tile * S::TILE_K, top = Box<P>::LINE + blockIdx.x % F::SHARERS * OWN_LINES;
    repeat<OWN_LINES / F::BOX_ROWS>([&](int box) {
      repeat<Box<P>::WIDTH / F::PANEL>([&](int panel) {
        int line = top + box * F::BOX_ROWS, column = Box<P>::COLUMN + panel * F::PANEL;
        int own = first + (F::K_MAJOR ? line : column);
        const TensorMap* map = &maps[F::K_MAJOR && own + F::BOX_ROWS > extent];
        u32 at = column / F::PANEL * PANEL_BYTES + line * PITCH;
        if (own < extent) visit(at, map, F::K_MAJOR ? k + column : own, F::K_MAJOR ? own : k + line);
      });
    });
  }

  // The bytes of a part that no block fetches.
  template <class P> INLINE u32 left_out() const {
    constexpr int LENGTH = (P::C1 - P::C0) * CELL;
    int past_end = min(max(first + P::C1 * CELL - extent, 0), LENGTH);
    return (F::K_MAJOR ? past_end : past_end / F::PANEL * F::PANEL) * (P::K1 - P::K0) * 2;
  }

  // Op.LOAD_BULK. A hint to L2 keeps what is read once from pushing out the rest. Loads of what other blocks read too
  // carry none, since they would no longer be merged.
  template <class P> INLINE void bulk(u32 slot, int tile, Phase landed, bool read_once) const {
    boxes<P>(tile, [&](u32 at, const TensorMap* map, int x, int y) {
#define LOAD_BOX(target, options, more)                                                                                \
  asm volatile("cp.async.bulk.tensor.2d." target ".global.mbarrier::complete_tx::bytes" options " [%0], [%1, {%2, %3}], [%4]" more ";" \
               ::"r"(slot + at), "l"(map), "r"(x), "r"(y), "r"(landed.address), "h"(u16((1 << F::SHARERS) - 1)), "l"(evict_first()) : "memory");
      if constexpr (F::SHARERS == 1) {
        if (read_once) { LOAD_BOX(BULK_TARGET, ".L2::cache_hint", ", %6") } else { LOAD_BOX(BULK_TARGET, "", "") }
      } else if (read_once) {
        LOAD_BOX("shared::cluster", ".multicast::cluster.L2::cache_hint", ", %5, %6")
      } else {
        LOAD_BOX("shared::cluster", ".multicast::cluster", ", %5")
      }
#undef LOAD_BOX
    });
    if (u32 bytes = left_out<P>()) landed.complete(bytes);
  }

  template <class P> INLINE void prefetch(int tile) const {
    boxes<P>(tile, [&](u32, const TensorMap* map, int x, int y) {
      asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(x), "r"(y) : "memory");
    });
  }

  // Op.FRAG. One ldmatrix brings two blocks where a cell has an even number, in the order of their registers in an MMA.
  template <class P> INLINE void frag(Registers& to, u32 slot) const {
    constexpr int AT_ONCE = CELL_BLOCKS % 2 ? 1 : 2;
    constexpr bool BLOCKS_FIRST = AT_ONCE == 2 && F::GIVES_ROWS;
    u32 matrix = lane_index() / 8 % (2 * AT_ONCE), line = lane_index() % 8;
    u32 own = origin() + 8 * (BLOCKS_FIRST ? matrix % 2 : matrix / 2), half = 8 * (BLOCKS_FIRST ? matrix / 2 : matrix % 2);
    repeat<(P::K1 - P::K0) / 16>([&](int i) {
      repeat<(P::C1 - P::C0) * CELL_BLOCKS / AT_ONCE>([&](int j) {
        int step = P::K0 / 16 + i, block = P::C0 * CELL_BLOCKS + j * AT_ONCE;
        u32 k = 16 * step + half, along = own + place(block);
        u32 address = slot + (F::K_MAJOR ? offset(along, line, k) : offset(k, line, along));
        auto &one = to.words[step][block], &other = to.words[step][block + AT_ONCE - 1];
        if constexpr (AT_ONCE == 1) load_matrices(one[0], one[1], address);
        else if constexpr (BLOCKS_FIRST) load_matrices(one[0], other[0], one[1], other[1], address);
        else load_matrices(one[0], one[1], other[0], other[1], address);
      });
    });
  }

  INLINE static void load_matrices(u32& x, u32& y, u32 address) {
    if constexpr (F::K_MAJOR)
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "r"(address) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "r"(address) : "memory");
  }

  INLINE static void load_matrices(u32& x, u32& y, u32& z, u32& w, u32 address) {
    if constexpr (F::K_MAJOR)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(address) : "memory");
  }

  // Op.LOAD_REG straight into the registers of an MMA. Each holds two neighbours in K.
  template <class P> INLINE void load(Registers& to, int tile) const {
    constexpr int ELEMENTS = F::K_MAJOR && F::PIECE > 2 ? 2 : 1;
    repeat<(P::K1 - P::K0) / 8>([&](int i) {
      repeat<(P::C1 - P::C0) * CELL_BLOCKS>([&](int j) {
        int block = P::C0 * CELL_BLOCKS + j, own = origin() + place(block) + lane_index() / 4;
        u32 parts[2] = {};
        repeat<2 / ELEMENTS>([&](int element) {
          int k = P::K0 + 8 * i + lane_index() % 4 * 2 + element;
          Source from = F::K_MAJOR ? source<ELEMENTS>(tile, own, k) : source<ELEMENTS>(tile, k, own);
          load_global<2 * ELEMENTS, false, true>(parts + element, from.address, from.exists);
        });
        to.words[P::K0 / 16 + i / 2][block][i % 2] = parts[0] | parts[1] << 16;
      });
    });
  }

  // The same for a folded A. Its loop has little time to spare, so each address is a constant past the first.
  template <class P> INLINE void load_folded(Registers& to, int tile) const {
    constexpr int ELEMENTS = F::PIECE > 2 ? 2 : 1;
    int line = lane_index() / 4, row = F::OWN > 1 ? min(first + line % F::OWN, extent - 1) : first;
    int lane_k = first_k + line / (8 / FOLDS) * STRETCH + lane_index() % 4 * 2;
    const char* of_tile = opaque(reinterpret_cast<const char*>(data + row * stride + lane_k) + u64(u32(tile)) * (2 * S::TILE_K));
    repeat<(P::K1 - P::K0) / 8>([&](int i) {
      if (fold_of(P::K0 / 16 + i / 2)) return;
      u32 parts[2] = {};
      repeat<2 / ELEMENTS>([&](int element) {
        int k = P::K0 + 8 * i + element;
        load_global<2 * ELEMENTS, false, true>(parts + element, of_tile + 2 * k, !S::RAGGED_K || tile * S::TILE_K + k < S::K - lane_k);
      });
      to.words[P::K0 / 16 + i / 2][0][i % 2] = parts[0] | parts[1] << 16;
    });
  }

  // What a wgmma takes for the step of K at `k`, and the lines or columns from `own` past the unit's origin.
  INLINE u64 descriptor(u32 slot, int own, int k) const {
    constexpr u64 SWIZZLE = F::PANEL == 64 ? 1 : F::PANEL == 32 ? 2 : 3;
    constexpr u32 NEXT_PANEL = F::K_MAJOR ? 1 : PANEL_BYTES / 16, NEXT_EIGHT_LINES = 8 * PITCH / 16;
    u32 unit = (slot & 0x3ffff) + (F::K_MAJOR ? unit_origin * PITCH : unit_origin / F::PANEL * PANEL_BYTES);
    u32 within = F::K_MAJOR ? k / F::PANEL * PANEL_BYTES + own * PITCH + k % F::PANEL * 2 : own / F::PANEL * PANEL_BYTES + k * PITCH;
    return (SWIZZLE << 30 | NEXT_EIGHT_LINES) << 32 | (unit / 16 + (within / 16 + (NEXT_PANEL << 16)));
  }
};
