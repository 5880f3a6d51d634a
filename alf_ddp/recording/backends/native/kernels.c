// Runs the entries that queue.py writes, and through them the instructions that writer.py writes.
// Each struct lists the words of one, in their order.
//
// No result depends on the number of threads: they divide the outputs, and never a sum.

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>
#include <time.h>

#undef I
typedef int64_t I;

enum { COPY, MAP, REDUCE, INDEX, PRODUCT, SQUARES, ADAM, TAKE, RECURRENCE, NOISE, EXCHANGE, LANE };
enum { FLOAT32, FLOAT64, INT64, INT32, INT8, UINT8, BOOL };
enum { SUM, ARGMAX, ARGMIN, MAX, MIN };
enum { GATHER, SCATTER, SCATTER_ADD };
enum { BY_TILES, BY_DOTS, BY_ROWS };
enum { WORDS = 20 };  // of an instruction
enum { CALL, MOVE, WRITE, SET_ROW, MOVE_TO_ROW, READ, READ_OR_STOP };
enum { DONE, OUT_OF_RANGE, NO_ANSWER };

// Work is counted in multiplications. Below these amounts, threads cost more than they save.
enum { LEAST_IN_AN_INSTRUCTION = 3000000, LEAST_IN_A_CALL = 6000000 };

// One entry of the queue. The values of a WRITE follow it, as does the instruction of a CALL that
// has no `target`.
typedef struct {
  I kind;
  union {
    char *target;
    I row;
  };
  union {
    char *source;
    I instructions;
  };
  union {
    I bytes, type, work;
  };
} Entry;

typedef struct {
  I kind, type, source_type;
  void *out, *source;
  I sizes[3], strides[3], source_strides[3];
} Copy;

// Each input is laid out as `out` is, or is one number if its bit in `scalars` is set.
typedef struct {
  I kind, type, function, size, scalars;
  void *out, *inputs[3];
} Map;

// From `[outer, length, inner]` to `[outer, inner]`.
typedef struct {
  I kind, type, function, outer, length, inner;
  void *out, *input;
} Reduce;

// `values[i]` comes from, or goes to, `table[offsets[i] + indices[i] * stride]`.
typedef struct {
  I kind, type, function, size, stride, limit;
  void *table, *values;
  I *indices, *offsets;
} Index;

// `out[i] = table[indices[i]]`, for rows of any type.
typedef struct {
  I kind, size, row_bytes, limit;
  char *out, *table;
  I *indices;
} Take;

// `out[t] = values[t] + factors[t] * out[t - 1]`, each `[length, size]`. It may run backwards.
typedef struct {
  I kind, type, length, size, is_reversed;
  void *out, *values, *factors;
} Recurrence;

// A matrix has an offset for each row and each column, so it can be an image's windows.
typedef struct {
  void *data;
  I *rows, *columns;
} Matrix;

// `c = a b + bias`, or `c += a b`; then 0 wherever `gate`, laid out as `c` and maybe `c`, is <= 0.
typedef struct {
  I kind, type, m, n, k;
  Matrix a, b, c;
  void *bias, *gate;
  I accumulates;
  I overlap;  // each run of this many rows of `c` may share memory
  // BY_DOTS needs both factors to be contiguous along `k`, a multiple of 16. BY_ROWS needs `n` to
  // be one, and `c` to be contiguous along it; so must `b` be, unless `k` is SHORT.
  I method;
} Product;

// The next `count` instructions are one block's. Lanes that follow each other may run side by side.
typedef struct {
  I kind, count;
  I lanes;  // in the first of them: how many there are
} Lane;

// Adds the squares of `values` to `total`.
typedef struct {
  I kind, type, size;
  void *values;
  double *total;
} Squares;

typedef struct {
  double rate, beta1, beta2, eps, decay, decoupled_decay;
} AdamSettings;

// Adam's step for one tensor, unless `skips` is set. `steps` is torch's count, in float32.
typedef struct {
  I kind, type, size;
  void *values, *gradient, *mean, *square;
  float *steps, *skips;
  AdamSettings *settings;
} Adam;

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define PIECES(size, piece) (((size) + (piece)-1) / (piece))

#include "team.h"

// The C library's float functions take one number at a time; loops over these two use vectors.

// `a * b + c`. It rounds once where the CPU can, in a loop's vectors and at its end alike.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define TIMES_PLUS(a, b, c) __builtin_fmaf(a, b, c)
#else
#define TIMES_PLUS(a, b, c) ((a) * (b) + (c))
#endif

// exp(x) is `(1 + result) * 2^*power`.
static inline float split_exp(float x, int32_t *power) {
  float shifted = TIMES_PLUS(x, 1.44269504f, 12582912.0f), whole = shifted - 12582912.0f;
  memcpy(power, &shifted, 4);
  *power -= 0x4b400000;
  float r = TIMES_PLUS(whole, 2.12194440e-4f, TIMES_PLUS(whole, -0.693359375f, x));
  float square = r * r;  // the terms go in pairs, which do not wait for each other
  float low = TIMES_PLUS(r, 1.0f / 6, 0.5f), middle = TIMES_PLUS(r, 1.0f / 120, 1.0f / 24);
  float high = TIMES_PLUS(r, 1.0f / 5040, 1.0f / 720);
  return TIMES_PLUS(square, TIMES_PLUS(square, TIMES_PLUS(square, high, middle), low), r);
}

static inline float two_to(int32_t power) {
  uint32_t bits = (uint32_t)(power + 127) << 23;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static inline float exp_float(float x) {
  int32_t power;
  float rest = split_exp(x < -110 ? -110 : x > 90 ? 90 : x, &power);
  return (1 + rest) * two_to(power / 2) * two_to(power - power / 2);
}

static inline float expm1_float(float x) {
  int32_t power;
  float rest = split_exp(x < -20 ? -20 : x > 90 ? 90 : x, &power);
  float half = two_to(power / 2), other = two_to(power - power / 2);  // 2^power may be too large
  return TIMES_PLUS(rest, half, half - two_to(power / 2 - power)) * other;
}

static inline float tanh_float(float x) {
  int32_t power;
  float rest = split_exp(fabsf(x) > 10 ? 20 : 2 * fabsf(x), &power);
  float grown = TIMES_PLUS(rest, two_to(power), two_to(power) - 1);
  return copysignf(grown / (grown + 2), x);
}

// As Python's `%`, whose result has the sign of `b`.
#define MODULO(T, rest_of)                               \
  static inline T modulo_##T(T a, T b) {                 \
    T rest = rest_of;                                    \
    return rest && (rest < 0) != (b < 0) ? rest + b : rest; \
  }
MODULO(I, b == 0 || b == -1 ? 0 : a % b)  // the CPU would trap on those two
MODULO(float, fmod(a, b))
MODULO(double, fmod(a, b))

#define exp_double exp
#define expm1_double expm1
#define tanh_double tanh

// Of the inputs a, b and c. All have one type, so a truth is 0 or 1.
#define FOR_ANY_TYPE(F)                 \
  F(add, a + b)                         \
  F(sub, a - b)                         \
  F(mul, a * b)                         \
  F(abs, a <= 0 ? 0 - a : a)            \
  F(minimum, a < b || a != a ? a : b)   \
  F(maximum, a > b || a != a ? a : b)   \
  F(eq, a == b)                         \
  F(ne, a != b)                         \
  F(lt, a < b)                          \
  F(le, a <= b)                         \
  F(gt, a > b)                          \
  F(ge, a >= b)                         \
  F(remainder, TYPED(modulo)(a, b))     \
  F(where, a != 0 ? b : c)              \
  F(threshold_backward, b <= c ? 0 : a)
#define FOR_FLOATS(F)                   \
  F(div, a / b)                         \
  F(lerp, fabs(c) < 0.5f ? a + c * (b - a) : b - (b - a) * (1 - c)) \
  F(pow, pow(a, b))                     \
  F(sqrt, sqrt(a))                      \
  F(exp, TYPED(exp)(a))                 \
  F(expm1, TYPED(expm1)(a))             \
  F(log, log(a))                        \
  F(log1p, log1p(a))                    \
  F(sin, sin(a))                        \
  F(cos, cos(a))                        \
  F(erf, erf(a))                        \
  F(lgamma, lgamma(a))                  \
  F(floor, floor(a))                    \
  F(ceil, ceil(a))                      \
  F(tanh, TYPED(tanh)(a))               \
  F(atanh, atanh(a))                    \
  F(sigmoid, 1 / (1 + TYPED(exp)(-a)))  \
  F(plain_elu, a > 0 ? a : TYPED(expm1)(a))                \
  F(plain_elu_backward, b > 0 ? a : a * TYPED(exp)(b))     \
  F(tanh_backward, a * (1 - b * b))     \
  F(sigmoid_backward, a * (1 - b) * b)

#define NUMBER(name, _) MAP_##name,
#define NAME(name, _) #name " "
enum { FOR_ANY_TYPE(NUMBER) FOR_FLOATS(NUMBER) };
const char *integer_functions = FOR_ANY_TYPE(NAME);
const char *functions = FOR_ANY_TYPE(NAME) FOR_FLOATS(NAME);

#define JOINED(name, type) name##_##type
#define WITH(name, type) JOINED(name, type)
#define TYPED(name) WITH(name, T)

#define T I
#define TOTAL I
#include "loops.h"
#undef T
#undef TOTAL

#define IS_FLOAT
#define TOTAL double
#define T float
#define SAME_SIZE_INTEGER int32_t
#include "loops.h"
#include "products.h"
#undef T
#undef SAME_SIZE_INTEGER
#define T double
#define SAME_SIZE_INTEGER int64_t
#include "loops.h"
#include "products.h"

static I bytes_of(I type) { return (const I[]){4, 8, 8, 4, 1, 1, 1}[type]; }

#define CAST(to, To, from, From)                                                            \
  case to * 8 + from:                                                                       \
    for (I i = first[0]; i < last[0]; i++)                                                  \
      for (I j = first[1]; j < last[1]; j++) {                                              \
        To *out = (To *)p->out + i * p->strides[0] + j * p->strides[1];                     \
        From *in = (From *)p->source + i * p->source_strides[0] + j * p->source_strides[1]; \
        if (step == 1 && source_step == 1)                                                  \
          for (I k = start; k < stop; k++) out[k] = (To)in[k];                              \
        else if (to == from && step == 1 && source_step == 0)                               \
          for (I k = start; k < stop; k++) out[k] = (To)in[0];                              \
        else                                                                                \
          for (I k = start; k < stop; k++) out[k * step] = (To)in[k * source_step];         \
      }                                                                                     \
    break;
#define CASTS(to, To)           \
  CAST(to, To, FLOAT32, float)  \
  CAST(to, To, FLOAT64, double) \
  CAST(to, To, INT64, int64_t)  \
  CAST(to, To, INT32, int32_t)  \
  CAST(to, To, INT8, int8_t)    \
  CAST(to, To, UINT8, uint8_t)

static void copy(const void *arguments, I part, I parts) {
  const Copy *p = arguments;
  int is_one_run = p->sizes[0] * p->sizes[1] * p->strides[2] * p->source_strides[2] == 1;
  if (is_one_run && p->type == p->source_type && parts == 1)
    return (void)memmove(p->out, p->source, p->sizes[2] * bytes_of(p->type));
  I first[3] = {0}, last[3] = {p->sizes[0], p->sizes[1], p->sizes[2]};
  int axis = last[0] > 1 ? 0 : last[1] > 1 ? 1 : 2;
  first[axis] = edge(p->sizes[axis], 1, part, parts);
  last[axis] = edge(p->sizes[axis], 1, part + 1, parts);
  I start = first[2], stop = last[2], step = p->strides[2], source_step = p->source_strides[2];
  switch (p->type * 8 + LESSER(p->source_type, UINT8)) {
    CASTS(FLOAT32, float)
    CASTS(FLOAT64, double)
    CASTS(INT64, int64_t)
    CASTS(INT32, int32_t)
    CASTS(INT8, int8_t)
    CASTS(UINT8, uint8_t)
    CASTS(BOOL, _Bool)
  }
}

static int take(const Take *p) {
  for (I i = 0; i < p->size; i++) {
    if (p->indices[i] < 0 || p->indices[i] >= p->limit) return 1;
    memcpy(p->out + i * p->row_bytes, p->table + p->indices[i] * p->row_bytes, p->row_bytes);
  }
  return 0;
}

#define OF_FLOATS(name, type) ((type) == FLOAT32 ? name##_float : name##_double)
#define OF_ANY(name, type) ((type) == INT64 ? name##_I : OF_FLOATS(name, type))

#include "exchange.h"
#include "noise.h"

static I work_of(const I *words) {
  const Copy *copy = (const Copy *)words;
  const Reduce *reduce = (const Reduce *)words;
  const Product *product = (const Product *)words;
  const Noise *noise = (const Noise *)words;
  switch (words[0]) {
    case COPY: return 8 * copy->sizes[0] * copy->sizes[1] * copy->sizes[2];
    case MAP: return 16 * ((const Map *)words)->size;
    case REDUCE: return reduce->inner >= 32 ? 4 * reduce->length * reduce->inner : 0;
    case ADAM: return 32 * ((const Adam *)words)->size;
    case PRODUCT: return product->m * product->n * (product->k + 16);
    case NOISE: return 256 * noise->steps * noise->members * noise->size;
  }
  return 0;
}

// That work if it is worth dividing among threads, and otherwise 0.
static I divisible_work(const I *words) {
  I work = work_of(words);
  return work >= LEAST_IN_AN_INSTRUCTION ? work : 0;
}

// Lanes that follow each other.
typedef struct {
  const I *first, *end;
  I lanes, work, divisible_work;
  _Atomic I status;
} Section;

static Section section_at(const I *words) {
  Section section = {words, words, ((const Lane *)words)->lanes};
  for (I lane = 0; lane < section.lanes; lane++)
    section.end += (1 + ((const Lane *)section.end)->count) * WORDS;
  for (; words < section.end; words += WORDS) {
    section.work += work_of(words);
    section.divisible_work += divisible_work(words);
  }
  return section;
}

I work_for_threads(const I *words, I count) {
  I total = 0;
  for (; count--; words += WORDS) {
    I in_lanes = words[0] == LANE ? section_at(words).work : 0;
    total += in_lanes >= LEAST_IN_AN_INSTRUCTION ? in_lanes : divisible_work(words);
  }
  return total;
}

static I run_instructions(const I *words, I count, I all_threads, I skips_exchanges);

static void run_lanes(const void *arguments, I part, I parts) {
  Section *section = (Section *)arguments;
  const I *words = section->first;
  for (I lane = 0; lane < section->lanes; lane++) {
    I count = ((const Lane *)words)->count;
    if (lane * parts / section->lanes == part)
      section->status |= run_instructions(words + WORDS, count, 1, 0);
    words += (1 + count) * WORDS;
  }
}

// A thread that keeps to its own blocks shares only the weights with the others. So lanes are the
// better way to use threads, unless they would leave some idle that large instructions could use.
static int gains_by_lanes(const Section *section, I threads) {
  if (section->work < LEAST_IN_AN_INSTRUCTION) return 0;
  return section->lanes >= threads || 2 * section->divisible_work < section->work;
}

static I run_instructions(const I *words, I count, I all_threads, I skips_exchanges) {
  for (; count--; words += WORDS) {
    I type = words[1], threads = all_threads > 1 && divisible_work(words) ? all_threads : 1;
    switch (words[0]) {
      case LANE: {
        if (all_threads == 1) break;
        Section section = section_at(words);
        if (!gains_by_lanes(&section, all_threads)) break;
        in_parts(all_threads, run_lanes, &section);
        if (section.status) return section.status;
        count -= (section.end - words) / WORDS - 1;
        words = section.end - WORDS;
        break;
      }
      case COPY: in_parts(threads, copy, words); break;
      case MAP: in_parts(threads, OF_ANY(map, type), words); break;
      case REDUCE: in_parts(threads, OF_ANY(reduce, type), words); break;
      case NOISE: in_parts(threads, noise, words); break;
      case SQUARES: OF_FLOATS(squares, type)((const Squares *)words); break;
      case RECURRENCE: OF_FLOATS(recurrence, type)((const Recurrence *)words); break;
      case INDEX:
        if (OF_ANY(index, type)((const Index *)words)) return OUT_OF_RANGE;
        break;
      case TAKE:
        if (take((const Take *)words)) return OUT_OF_RANGE;
        break;
      case PRODUCT: in_parts(threads, OF_FLOATS(product, type), words); break;
      case ADAM: {
        const Adam *p = (const Adam *)words;
        if (*p->skips) break;
        *p->steps += 1;
        in_parts(threads, OF_FLOATS(adam, type), p);
        break;
      }
      case EXCHANGE: {
        const Exchange *p = (const Exchange *)words;
        if (skips_exchanges)
          memmove(p->out, p->parts, p->size * bytes_of(type));
        else if (exchange(p))
          return NO_ANSWER;
      }
    }
  }
  return DONE;
}

static const Entry *following(const Entry *entry) {
  I bytes = entry->kind == WRITE ? PIECES(entry->bytes, 8) * 8 : 0;
  if (entry->kind == CALL && !entry->target) bytes = WORDS * sizeof(I);
  return (const Entry *)((const char *)(entry + 1) + bytes);
}

// Runs a queue of that many `bytes`. Each READ puts one more value into `numbers`.
I run(const Entry *first, I bytes, I threads, I skips_exchanges, double *numbers) {
  const Entry *end = (const Entry *)((const char *)first + bytes);
  I work = 0, row = 0, status = DONE;
  for (const Entry *e = first; threads > 1 && e < end; e = following(e))
    work += e->kind == CALL ? e->work : 0;
  threads = gather_team(work < LEAST_IN_A_CALL ? 1 : threads);
  for (const Entry *e = first; e < end && status == DONE; e = following(e)) {
    if (e->kind == CALL) {
      const I *words = e->target ? (const I *)e->target : (const I *)(e + 1);
      status = run_instructions(words, e->instructions, threads, skips_exchanges);
    } else if (e->kind == SET_ROW) {
      row = e->row;
    } else if (e->kind == READ || e->kind == READ_OR_STOP) {
      void *x = e->source;
      *numbers = e->type == FLOAT32 ? *(float *)x : e->type == FLOAT64 ? *(double *)x : *(I *)x;
      if (*numbers++ && e->kind == READ_OR_STOP) break;
    } else if (e->bytes) {
      char *target = e->target + (e->kind == MOVE_TO_ROW ? row * e->bytes : 0);
      memmove(target, e->kind == WRITE ? (const char *)(e + 1) : e->source, e->bytes);
    }
  }
  dismiss_team(threads);
  return status;
}
