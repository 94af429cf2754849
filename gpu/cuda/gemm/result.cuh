// Op.STORE_GLOBAL: adds up the sums of blocks that split K, applies the epilogue, and writes C.
// Each way to store takes one `addends` if there is a fusion, and none otherwise: see fusion/gemm.cuh.

template <class T> INLINE u32 rounded_pair(float low, float high) {
  u32 pair;
  if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class S> struct Result {
  using Rows = Factor<S, typename S::Rows>;
  using Columns = Factor<S, typename S::Columns>;
  using Out = typename S::Out;
  static constexpr bool TRANSPOSED = !S::A::GIVES_ROWS;  // the quads' rows are columns of C
  static constexpr int QUADS = Sums<S>::STRIPS * Columns::BLOCKS, OWN_QUADS = (QUADS + S::SPLIT - 1) / S::SPLIT;
  static constexpr int STAGED_BLOCKS = 8, STAGED_BYTES = 16 * 8 * STAGED_BLOCKS * 2;

  const GemmArguments& args;
  const TensorMaps& maps;
  int first_row, first_column;  // of this warp's quads

  INLINE Result(const GemmArguments& args, const TensorMaps& maps, const Rows& rows, const Columns& columns)
      : args(args), maps(maps), first_row(rows.first + rows.origin()), first_column(columns.first + columns.origin()) {}

  struct Spot {
    int m, n;
    INLINE Spot(int row, int column) : m(TRANSPOSED ? column : row), n(TRANSPOSED ? row : column) {}
  };

  INLINE Spot corner(int strip, int block, int down = 0, int across = 0) const {
    return {first_row + Rows::place(2 * strip) + down, first_column + Columns::place(block) + across};
  }

  INLINE Spot spot(int strip, int block, int i) const {
    return corner(strip, block, lane_index() / 4 + i / 2 * 8, lane_index() % 4 * 2 + i % 2);
  }

  // Past a folded A's rows, the columns repeat.
  INLINE bool exists(Spot at) const { return at.m < args.m && at.n < S::N && (Columns::FOLDS == 1 || at.m < first_column + S::A::OWN); }

  INLINE Out* address(Spot at) const { return static_cast<Out*>(args.c) + at.m * args.c_stride_m + at.n * args.c_stride_n; }

  template <class Epilogue> INLINE void finish(float* quad, int strip, int block, Epilogue epilogue) const {
    if constexpr (S::HAS_EPILOGUE) {
      repeat<4>([&](int i) {
        Spot at = spot(strip, block, i);
        if (exists(at)) quad[i] = epilogue(at.m, at.n, quad[i]);
      });
    }
  }

  // With rows of C that are contiguous and aligned, a lane stores two neighbours at once.
  INLINE void store_quad(const float* quad, int strip, int block) const {
    if constexpr (S::C_IN_ROWS) {
      repeat<2>([&](int half) {
        u32 pair = rounded_pair<Out>(quad[2 * half], quad[2 * half + 1]);
        Spot at = spot(strip, block, 2 * half);
        if constexpr (TRANSPOSED) {
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
          at = corner(strip, block, 8 * half + lane_index() % 4 * 2, lane_index() / 4);
        }
        if (exists(at)) *reinterpret_cast<u32*>(static_cast<Out*>(args.c) + at.m * args.c_stride_m + at.n) = pair;
      });
    } else {
      repeat<4>([&](int i) {
        if (Spot at = spot(strip, block, i); exists(at)) store_rounded(address(at), quad[i]);
      });
    }
  }

  template <class Epilogue, class... Addends> INLINE void store_from_registers(Sums<S>& sums, Epilogue epilogue, Addends... addends) const {
    repeat<QUADS>([&](int i) {
      int strip = i / Columns::BLOCKS, block = i % Columns::BLOCKS;
      // No load can pass a store, since the residual may be C. So several quads get their addends at a time.
      if constexpr (sizeof...(Addends) > 0) {
        repeat<STAGED_BLOCKS>([&](int ahead) {
          int next = i + ahead, next_strip = next / Columns::BLOCKS, next_block = next % Columns::BLOCKS;
          if (i % STAGED_BLOCKS == 0 && next < QUADS) (addends(sums.quad(next_strip, next_block), next_strip, next_block), ...);
        });
      }
      finish(sums.quad(strip, block), strip, block, epilogue);
      store_quad(sums.quad(strip, block), strip, block);
    });
  }

  // Each warp sends its quads off by TMA, in pieces of eight, through two buffers of its own. So no warp waits for
  // another, and two pieces can leave while the next job starts.
  static constexpr int WHOLE = Columns::CELL_BLOCKS / STAGED_BLOCKS, TAIL = Columns::CELL_BLOCKS % STAGED_BLOCKS;
  static constexpr int CELL_PIECES = WHOLE + (TAIL > 0), STRIP_PIECES = S::Columns::CELLS * CELL_PIECES;
  static constexpr int PIECES = Sums<S>::STRIPS * STRIP_PIECES;

  struct Piece {
    u32 pairs[STAGED_BLOCKS][2];
    int m, n;
  };

  // A persistent block would stall until the buffers were free again. With registers to spare it holds the last
  // pieces back instead, and sends them from the next job's loop, where the tensor cores have work meanwhile.
  template <int MOST> struct Held {
    static constexpr int COUNT = PIECES > 2 ? least(MOST, PIECES - 2) : 0;
    Piece pieces[COUNT ? COUNT : 1];
    bool any = false;

    INLINE void send(const TensorMaps& maps, u32 staging) {
      if (any) repeat<COUNT>([&](int i) { send_piece(PIECES - COUNT + i, pieces[i], maps, staging); });
      any = false;
    }
  };

  template <int MOST, class Epilogue, class... Addends>
  INLINE void store_through_lds(Sums<S>& sums, u32 staging, Held<MOST>& held, Epilogue epilogue, Addends... addends) const {
    constexpr int SENT = PIECES - Held<MOST>::COUNT;
    repeat<SENT>([&](int i) { send_piece(i, rounded_piece(i, sums, epilogue, addends...), maps, staging); });
    repeat<PIECES - SENT>([&](int i) { held.pieces[i] = rounded_piece(SENT + i, sums, epilogue, addends...); });
    held.any = true;
  }

  INLINE static constexpr bool is_whole(int piece) { return piece % CELL_PIECES < WHOLE; }

  template <class Epilogue, class... Addends>
  INLINE Piece rounded_piece(int number, Sums<S>& sums, Epilogue epilogue, Addends... addends) const {
    int strip = number / STRIP_PIECES, cell = number % STRIP_PIECES / CELL_PIECES;
    int first = cell * Columns::CELL_BLOCKS + number % CELL_PIECES * STAGED_BLOCKS;
    Spot at = corner(strip, first);
    Piece piece{{}, at.m, at.n};
    repeat<STAGED_BLOCKS>([&](int block) {
      if (!is_whole(number) && block >= TAIL) return;
      float* quad = sums.quad(strip, first + block);
      (addends(quad, strip, first + block), ...);
      finish(quad, strip, first + block, epilogue);
      repeat<2>([&](int half) { piece.pairs[block][half] = rounded_pair<Out>(quad[2 * half], quad[2 * half + 1]); });
    });
    return piece;
  }

  INLINE static void send_piece(int number, const Piece& piece, const TensorMaps& maps, u32 staging) {
    u32 buffer = staging + number % 2 * STAGED_BYTES;
    if (number == 0) wait_for_stores<0>();
    if (number > 1) wait_for_stores<1>();
    if (is_whole(number)) send<STAGED_BLOCKS>(piece, buffer, maps.c[0]);
    else send<TAIL>(piece, buffer, maps.c[1]);
  }

  template <int PENDING> INLINE static void wait_for_stores() {
    if (lane_index() == 0) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
    __syncwarp();
  }

  template <int BLOCKS> INLINE static void send(const Piece& piece, u32 buffer, const TensorMap& map) {
    auto& pairs = piece.pairs;
    repeat<BLOCKS / 2>([&](int i) { store_matrices(buffer + staged<BLOCKS>(2 * i + lane_index() / 16), pairs[2 * i], pairs[2 * i + 1]); });
    if constexpr (BLOCKS % 2) store_matrices(buffer + staged<BLOCKS>(BLOCKS - 1), pairs[BLOCKS - 1]);
    proxy_fence();
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
                   ::"l"(&map), "r"(piece.n), "r"(piece.m), "r"(buffer) : "memory");
  }

  // Where this lane's line of a block's two matrices goes. Boxes whose lines are 32 or 128 bytes long are swizzled.
  template <int BLOCKS> INLINE static u32 staged(u32 block) {
    u32 line = lane_index() % 8, half = lane_index() / 8 % 2;
    if constexpr (TRANSPOSED) return (8 * block + line) * 32 + (half ^ line / 4) * 16;
    else return ((8 * half + line) * BLOCKS + (BLOCKS == STAGED_BLOCKS ? block ^ line : block)) * 16;
  }

  INLINE static void store_matrices(u32 address, const u32* one) {
    if constexpr (TRANSPOSED)
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(one[0]), "r"(one[1]) : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(one[0]), "r"(one[1]) : "memory");
  }

  INLINE static void store_matrices(u32 address, const u32* one, const u32* other) {
    if constexpr (TRANSPOSED)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(one[0]), "r"(one[1]), "r"(other[0]), "r"(other[1]) : "memory");
    else
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(one[0]), "r"(one[1]), "r"(other[0]), "r"(other[1]) : "memory");
  }

  // With K split across a cluster, each block finishes OWN_QUADS of every thread's quads. The others send it theirs,
  // which count on its mbarrier. The order of the additions is fixed, so results repeat bit for bit.
  INLINE static u32 bytes_expected() {
    int own = max(0, min(OWN_QUADS, QUADS - int(blockIdx.x % S::SPLIT) * OWN_QUADS));
    return (S::SPLIT - 1) * own * S::MULTIPLYING_THREADS * 16;
  }

  // In a loop, the compiler would put this block's rank in the owner's place, and index the sums at run time.
  template <int RANK = 0, class Visit> INLINE static void for_each_rank(Visit visit) {
    visit(RANK);
    if constexpr (RANK + 1 < S::SPLIT) for_each_rank<RANK + 1>(visit);
  }

  template <class Epilogue, class... Addends>
  INLINE void add_up_and_store(Sums<S>& sums, u32 exchange, Phase received, u32 thread, Epilogue epilogue, Addends... addends) const {
    u32 rank = blockIdx.x % S::SPLIT;
    auto place = [&](u32 sender, int i) { return ((sender * OWN_QUADS + i) * S::MULTIPLYING_THREADS + thread) * 16; };
    auto for_quads_of = [&](int owner, auto visit) {
      repeat<OWN_QUADS>([&](int i) {
        int number = owner * OWN_QUADS + i, strip = number / Columns::BLOCKS, block = number % Columns::BLOCKS;
        if (number < QUADS) visit(sums.quad(strip, block), i, strip, block);
      });
    };
    wait_for_cluster();  // every block has started, and its mbarrier is ready
    for_each_rank([&](int owner) {
      if (owner == rank) return;
      u32 to = in_block(exchange, owner), signal = in_block(received.address, owner);
      for_quads_of(owner, [&](float* quad, int i, int, int) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                     ::"r"(to + place(rank - (rank > owner), i)), "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]), "r"(signal) : "memory");
      });
    });
    received.wait();
    for_each_rank([&](int owner) {
      if (owner != rank) return;
      for_quads_of(owner, [&](float* quad, int i, int, int) {
        repeat<S::SPLIT - 1>([&](int sender) {
          float part[4];
          asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                       : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3]) : "r"(exchange + place(sender, i)) : "memory");
          repeat<4>([&](int j) { quad[j] += part[j]; });
        });
      });
      if constexpr (sizeof...(Addends) > 0) for_quads_of(owner, [&](float* quad, int, int strip, int block) { (addends(quad, strip, block), ...); });
      for_quads_of(owner, [&](float* quad, int, int strip, int block) {
        finish(quad, strip, block, epilogue);
        store_quad(quad, strip, block);
      });
    });
  }
};
