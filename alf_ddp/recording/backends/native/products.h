// Matrix products of the type T. kernels.c includes this once for each floating-point type.

#ifndef VECTOR_BYTES
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define ROWS 8  // of a tile, whose sums stay in registers
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#define ROWS 6
#else
#define VECTOR_BYTES 16
#define ROWS 6
#endif
#define LANES ((I)(VECTOR_BYTES / sizeof(T)))
#define WIDTH (2 * LANES)  // of a tile
#define DEPTH 128          // of a panel: the part of `b` that stays in the first cache
#define HEIGHT 768         // of the parts of `a` and `c` that stay in the second
#define BREADTH 256        // of that part of `c`
#define PACKED_HEIGHT (8 * WIDTH)
#define SHORT 8            // a sum of up to this many terms is not worth a tile
#define AT_ONCE (VECTOR_BYTES == 64 ? 16 : 8)  // of the sums of `dots_of`, to stay in registers
#define VECTOR TYPED(Vector)
#define MASK TYPED(Mask)
#define UNROLLED _Pragma("GCC unroll 16")

static inline int is_run(const I *offsets, I size) {
  I gaps = 0;
  for (I i = 0; i < size; i++) gaps |= offsets[i] - offsets[0] - i;
  return !gaps;
}

// The lines of the next panel, which are fetched into the cache during the work on this one.
typedef struct {
  const void *lines[2 * DEPTH];
  I count;
} Ahead;
_Static_assert(VECTOR_BYTES <= 64, "a panel's row would have more than two lines");

// A thread takes some rows, or some columns if there are more of those.
typedef struct {
  I first_row, last_row, first_column, last_column;
} Region;

static Region region(const Product *p, I rows, I columns, I part, I parts) {
  I first = edge(p->n, columns, part, parts), last = edge(p->n, columns, part + 1, parts);
  if (p->n > p->m && !p->overlap) return (Region){0, p->m, first, last};
  I unit = p->overlap ? p->overlap : rows;
  return (Region){edge(p->m, unit, part, parts), edge(p->m, unit, part + 1, parts), 0, p->n};
}
#endif

// Only here may a product and a sum round once. Elsewhere a loop's vectors and its end must agree.
#ifndef __clang__
#pragma GCC push_options
#pragma GCC optimize("fp-contract=fast")
#define FUSED
#else
#define FUSED _Pragma("clang fp contract(fast)")
#endif

typedef T VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
typedef SAME_SIZE_INTEGER MASK __attribute__((vector_size(VECTOR_BYTES)));

// Interleaves the first halves of `x` and `y`, or with a `half` of 1, the second.
static inline VECTOR TYPED(zip)(VECTOR x, VECTOR y, int half) {
#ifdef __clang__
  VECTOR result;
  UNROLLED for (int i = 0; i < LANES; i++) result[i] = (i % 2 ? y : x)[(half * LANES + i) / 2];
  return result;
#else
  MASK order = {0};
  UNROLLED for (int i = 0; i < LANES; i++) order[i] = i % 2 * LANES + (half * LANES + i) / 2;
  return __builtin_shuffle(x, y, order);
#endif
}

static inline VECTOR TYPED(gated)(VECTOR values, VECTOR gate) {
  return (VECTOR)((MASK)values & ~(MASK)(gate <= 0));
}

// Copies a panel of `b`. Past the `width`, its last column repeats.
static void TYPED(pack)(T *panel, const T *b, const I *rows, I depth, const I *columns, I width) {
  I k = 0;
  if (width == WIDTH && is_run(columns, WIDTH)) {
    for (; k < depth; k++) memcpy(panel + k * WIDTH, b + rows[k] + *columns, WIDTH * sizeof(T));
  } else if (is_run(rows, depth)) {
    for (; k + LANES <= depth; k += LANES)
      for (I first = 0; first < WIDTH; first += LANES) {
        VECTOR now[LANES], next[LANES];
        UNROLLED for (I j = 0; j < LANES; j++)
          now[j] = *(VECTOR *)(b + rows[k] + columns[LESSER(first + j, width - 1)]);
        UNROLLED for (I round = 0; round < __builtin_ctz(LANES); round++) {  // a transposition
          UNROLLED for (I j = 0; j < LANES; j++)
            next[j] = TYPED(zip)(now[j / 2], now[(j + LANES) / 2], j % 2);
          UNROLLED for (I j = 0; j < LANES; j++) now[j] = next[j];
        }
        UNROLLED for (I j = 0; j < LANES; j++)
          *(VECTOR *)(panel + (k + j) * WIDTH + first) = now[j];
      }
  }
  for (; k < depth; k++)
    for (I j = 0; j < WIDTH; j++) panel[k * WIDTH + j] = b[rows[k] + columns[LESSER(j, width - 1)]];
}

// Writes one entry of `c`, from the first or the last part of its sum, or from both.
static inline void TYPED(put)(const Product *p, I m, I n, T sum, int is_first, int is_last) {
  I offset = p->c.rows[m] + p->c.columns[n];
  T *c = (T *)p->c.data + offset;
  *c = sum + (p->accumulates || !is_first ? *c : p->bias ? ((T *)p->bias)[n] : 0);
  if (is_last && p->gate && ((T *)p->gate)[offset] <= 0) *c = 0;
}

static void TYPED(look_ahead)(Ahead *ahead, const Product *p, I k, I n) {
  I depth = LESSER(DEPTH, p->k - k), width = LESSER(WIDTH, p->n - n), count = 0;
  const I *outer = p->b.rows + k, *inner = p->b.columns + n;
  I outers = depth, inners = width;
  if (!is_run(inner, inners)) outer = inner, inner = p->b.rows + k, outers = width, inners = depth;
  if (is_run(inner, inners))
    for (I i = 0; i < outers; i++)
      for (I j = 0; j < inners; j += 64 / sizeof(T))
        ahead->lines[count++] = (T *)p->b.data + outer[i] + inner[j];
  ahead->count = count;
}

static inline __attribute__((always_inline)) void TYPED(add_products)(
    VECTOR sums[ROWS][2], const T *rows[ROWS], I column, const VECTOR *b) {
  FUSED
  const VECTOR left = b[0], right = b[1];
  UNROLLED for (I i = 0; i < ROWS; i++) {
    T x = rows[i][column];
    sums[i][0] += x * left;
    sums[i][1] += x * right;
  }
}

// The rows `m` to `stop`, times a panel that begins at `k` and `n`. `a` begins at `m` and `k`.
static void TYPED(by_panel)(const Product *p, Matrix a, const T *panel, I m, I stop, I k, I n,
                            const Ahead *ahead) {
  FUSED
  I depth = LESSER(DEPTH, p->k - k), width = LESSER(WIDTH, p->n - n), fetched = 0;
  int is_whole = width == WIDTH && is_run(p->c.columns + n, WIDTH), is_last = k + depth == p->k;
  int adds = p->accumulates || k;
  T *c = (T *)p->c.data + p->c.columns[n];
  T *gate = is_last && p->gate ? (T *)p->gate + p->c.columns[n] : 0;
  const I *c_rows = p->c.rows;
  VECTOR bias[2] = {{0}, {0}};
  if (is_whole && p->bias) memcpy(bias, (T *)p->bias + n, sizeof(bias));
  for (I first = m; m < stop; m += ROWS) {
    const T *rows[ROWS];
    I offsets[ROWS];
    VECTOR sums[ROWS][2];
    UNROLLED for (I i = 0; i < ROWS; i++) {
      I row = LESSER(m + i, stop - 1);
      rows[i] = (T *)a.data + a.rows[row - first];
      offsets[i] = c_rows[row];
      __builtin_prefetch(c + offsets[i], 1);
      __builtin_prefetch(c + offsets[i] + LANES, 1);
      sums[i][0] = sums[i][1] = (VECTOR){0};
    }
    I j = 0;
    for (I end = LESSER(depth, ahead->count - fetched); j < end; j++) {
      __builtin_prefetch(ahead->lines[fetched++], 0, 2);
      TYPED(add_products)(sums, rows, a.columns[j], (VECTOR *)panel + 2 * j);
    }
    for (; j < depth; j++) TYPED(add_products)(sums, rows, a.columns[j], (VECTOR *)panel + 2 * j);
    if (is_whole) {
      UNROLLED for (I i = 0; i < ROWS; i++) {
        if (m + i >= stop) break;
        I offset = offsets[i];
        UNROLLED for (I half = 0; half < 2; half++) {
          VECTOR *out = (VECTOR *)(c + offset) + half;
          VECTOR value = sums[i][half] + (adds ? *out : bias[half]);
          if (gate) value = TYPED(gated)(value, gate == c ? value : ((VECTOR *)(gate + offset))[half]);
          *out = value;
        }
      }
    } else {
      T tile[ROWS][WIDTH];
      UNROLLED for (I i = 0; i < 2 * ROWS; i++) ((VECTOR *)tile)[i] = sums[i / 2][i % 2];
      for (I i = 0; i < LESSER(ROWS, stop - m); i++)
        for (I j = 0; j < width; j++) TYPED(put)(p, m + i, n + j, tile[i][j], !k, is_last);
    }
  }
}

// A part of `c` that stays in the cache until its sums are whole.
static void TYPED(by_panels)(const Product *p, Region r, int packs_a) {
  T panel[DEPTH * WIDTH] __attribute__((aligned(64)));
  T packed[PACKED_HEIGHT * DEPTH] __attribute__((aligned(64)));
  I rows[PACKED_HEIGHT], columns[DEPTH], height = r.last_row - r.first_row;
  int is_far = p->k * p->n * sizeof(T) > 16384;  // a smaller `b` is not worth fetching ahead
  Ahead ahead;
  for (I k = 0; k < p->k; k += DEPTH) {
    I depth = LESSER(DEPTH, p->k - k);
    Matrix a = {p->a.data, p->a.rows + r.first_row, p->a.columns + k};
    if (packs_a) {
      for (I i = 0; i < height; i += WIDTH)
        TYPED(pack)(packed + i * DEPTH, a.data, a.columns, depth, a.rows + i,
                    LESSER(WIDTH, height - i));
      for (I i = 0; i < height; i++) rows[i] = i / WIDTH * WIDTH * DEPTH + i % WIDTH;
      for (I j = 0; j < depth; j++) columns[j] = j * WIDTH;
      a = (Matrix){packed, rows, columns};
    }
    for (I n = r.first_column; n < r.last_column; n += WIDTH) {
      TYPED(pack)(panel, p->b.data, p->b.rows + k, depth, p->b.columns + n, LESSER(WIDTH, p->n - n));
      int is_last = n + WIDTH >= r.last_column;
      I next_k = is_last ? k + DEPTH : k, next_n = is_last ? r.first_column : n + WIDTH;
      ahead.count = 0;
      if (is_far && next_k < p->k) TYPED(look_ahead)(&ahead, p, next_k, next_n);
      TYPED(by_panel)(p, a, panel, r.first_row, r.last_row, k, n, &ahead);
    }
  }
}

static void TYPED(tiles)(const void *arguments, I part, I parts) {
  const Product *p = arguments;
  Region r = region(p, ROWS, WIDTH, part, parts);
  // In a transposed `a`, as a weight's gradient has, a row's entries evict each other's lines.
  int packs_a = !p->overlap && p->k > 1 && p->n > 2 * WIDTH && p->m >= WIDTH &&
                is_run(p->a.rows, WIDTH);
  I height = packs_a ? PACKED_HEIGHT : HEIGHT, breadth = BREADTH;
  if (p->overlap) height = PIECES(HEIGHT, p->overlap) * p->overlap, breadth = p->n;
  if (packs_a && p->k <= 32) height = WIDTH, breadth = p->n;  // the time goes to writing `c`
  for (I m = r.first_row; m < r.last_row; m += height)
    for (I n = r.first_column; n < r.last_column; n += breadth) {
      I stop = LESSER(m + height, r.last_row), end = LESSER(n + breadth, r.last_column);
      TYPED(by_panels)(p, (Region){m, stop, n, end}, packs_a);
    }
}

// Each row of `c` as a weighted sum of the rows of `b`, which lie `stride` apart.
static inline __attribute__((always_inline)) void TYPED(weighted_rows)(
    const Product *p, const T *b, I stride, I first_row, I last_row, I n, const int vectors) {
  FUSED
  const Product own = *p;  // so that no store makes the compiler read `p` again
  const VECTOR *bias = own.bias ? (VECTOR *)((T *)own.bias + n) : 0;
  for (I m = first_row; m < last_row; m++) {
    const T *a = (T *)own.a.data + own.a.rows[m];
    I offset = own.c.rows[m] + n;
    VECTOR sums[8], *out = (VECTOR *)((T *)own.c.data + offset);
    const VECTOR *start = own.accumulates ? out : bias;
    if (start) {
      UNROLLED for (int i = 0; i < vectors; i++) sums[i] = start[i];
    } else {
      UNROLLED for (int i = 0; i < vectors; i++) sums[i] = (VECTOR){0};
    }
    for (I k = 0; k < own.k; k++) {
      T weight = a[own.a.columns[k]];
      const VECTOR *row = (VECTOR *)(b + k * stride);
      UNROLLED for (int i = 0; i < vectors; i++) sums[i] += weight * row[i];
    }
    if (own.gate == own.c.data) {
      UNROLLED for (int i = 0; i < vectors; i++) sums[i] = TYPED(gated)(sums[i], sums[i]);
    } else if (own.gate) {
      const VECTOR *gate = (VECTOR *)((T *)own.gate + offset);
      UNROLLED for (int i = 0; i < vectors; i++) sums[i] = TYPED(gated)(sums[i], gate[i]);
    }
    UNROLLED for (int i = 0; i < vectors; i++) out[i] = sums[i];
  }
}

// For a few rows, or a short sum: as in a network's first and last layers, and their gradients.
static void TYPED(rows)(const Product *p, I part, I parts) {
  Region r = region(p, 1, 8 * LANES, part, parts);
  T copied[SHORT * 8 * LANES] __attribute__((aligned(64)));
  for (I n = r.first_column, width; n < r.last_column; n += width) {
    width = r.last_column - n >= 8 * LANES ? 8 * LANES : LANES;
    const T *b = (T *)p->b.data + p->b.columns[n];
    I stride = p->k > 1 ? p->b.rows[1] : 0;
    if (p->k <= SHORT) {  // only then may the entries of a row of `b` lie apart
      for (I k = 0; k < p->k; k++)
        for (I j = 0; j < width; j++)
          copied[k * width + j] = ((T *)p->b.data)[p->b.rows[k] + p->b.columns[n + j]];
      b = copied, stride = width;
    }
    if (width == LANES)
      TYPED(weighted_rows)(p, b, stride, r.first_row, r.last_row, n, 1);
    else
      TYPED(weighted_rows)(p, b, stride, r.first_row, r.last_row, n, 8);
  }
}

// For a few rows or columns, where packing would take longer than the product: 16 sums at a time.
static inline __attribute__((always_inline)) void TYPED(dots_of)(const Product *p, Region r,
                                                                 const int height) {
  FUSED
  const int width = 16 / height;
  const Product own = *p;
  for (I n = r.first_column; n < r.last_column; n += width)
    for (I m = r.first_row; m < r.last_row; m += height) {
      const T *rows[16], *columns[16];
      VECTOR sums[16];
      UNROLLED for (I i = 0; i < height; i++)
        rows[i] = (T *)own.a.data + own.a.rows[LESSER(m + i, own.m - 1)];
      UNROLLED for (I i = 0; i < width; i++)
        columns[i] = (T *)own.b.data + own.b.columns[LESSER(n + i, own.n - 1)];
      UNROLLED for (I first = 0; first < 16; first += AT_ONCE) {
        UNROLLED for (I i = first; i < first + AT_ONCE; i++) sums[i] = (VECTOR){0};
        for (I k = 0; k < own.k; k += LANES)
          UNROLLED for (I i = first; i < first + AT_ONCE; i++)
            sums[i] += *(VECTOR *)(rows[i % height] + k) * *(VECTOR *)(columns[i / height] + k);
      }
      T totals[16];
      UNROLLED for (I first = 0; first < 16; first += LANES) {  // each vector's sum into a lane
        VECTOR *v = sums + first;
        UNROLLED for (I round = 1; round <= __builtin_ctz(LANES); round++)
          UNROLLED for (I i = 0; i < LANES >> round; i++) {
            VECTOR other = v[i + (LANES >> round)];
            v[i] = TYPED(zip)(v[i], other, 0) + TYPED(zip)(v[i], other, 1);
          }
        *(VECTOR *)(totals + first) = *v;
      }
      for (I j = 0; j < LESSER(width, r.last_column - n); j++)
        for (I i = 0; i < LESSER(height, r.last_row - m); i++)
          TYPED(put)(&own, m + i, n + j, totals[height * j + i], 1, 1);
    }
}

static void TYPED(product)(const void *arguments, I part, I parts) {
  const Product *p = arguments;
  if (p->method == BY_TILES) return TYPED(tiles)(p, part, parts);
  if (p->method == BY_ROWS) return TYPED(rows)(p, part, parts);
  Region r = region(p, 16, 16, part, parts);
  if (p->n == 1) return TYPED(dots_of)(p, r, 16);
  if (p->n == 2) return TYPED(dots_of)(p, r, 8);
  if (p->m <= 2) return TYPED(dots_of)(p, r, 2);
  TYPED(dots_of)(p, r, 4);
}

#undef FUSED
#ifndef __clang__
#pragma GCC pop_options
#endif
