// Runs the instructions that program.py writes. Each struct lists one's words, in their order.
//
// No result depends on the number of threads: they divide the outputs, and never a sum.

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#undef I
typedef int64_t I;

enum { COPY, MAP, REDUCE, INDEX, PRODUCT, SQUARES, ADAM };
enum { FLOAT32, FLOAT64, INT64, INT32, INT8, UINT8, BOOL };
enum { SUM, ARGMAX, ARGMIN, MAX, MIN };
enum { GATHER, SCATTER, SCATTER_ADD };
enum { WORDS = 20 };  // of an instruction
enum { LEAST_FOR_THREADS = 6000000 };  // multiplications in a call; below, waking them costs more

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
  I by_dots;  // both factors are contiguous along `k`, a multiple of 16
} Product;

// Adds the squares of `values` to `total`.
typedef struct {
  I kind, type, size;
  void *values;
  double *total;
} Squares;

typedef struct {
  double rate, beta1, beta2, eps, decay;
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

typedef void Work(const void *arguments, I part, I parts);

// The threads of one call. Parts are numbered on from job to job, and go to whoever is free. So the
// leader waits only for parts that have begun, and not for a thread that is asleep or has no core.
typedef struct {
  I size;
  Work *work;
  const void *arguments;
  _Atomic I offered, taken, done, has_ended;
} Team;

static void take_a_part(Team *team) {
  I part = team->taken;
  if (part < team->offered && atomic_compare_exchange_strong(&team->taken, &part, part + 1)) {
    team->work(team->arguments, part % team->size, team->size);
    team->done++;
  } else {
    sched_yield();
  }
}

static void in_parts(Team *team, Work *work, const void *arguments, int is_worthwhile) {
  if (team->size == 1 || !is_worthwhile) return work(arguments, 0, 1);
  team->work = work;
  team->arguments = arguments;
  team->taken++;  // the first part is always the leader's, whose cache has its rows
  team->offered += team->size;
  work(arguments, 0, team->size);
  for (team->done++; team->done < team->offered;) take_a_part(team);
}

static I with_team(I threads, I lead(Team *, const void *, I), const void *items, I count) {
  Team team = {threads};
  if (threads == 1) return lead(&team, items, count);
  I result = 0;
#pragma omp parallel num_threads(threads)
  {
#pragma omp master
    {
      result = lead(&team, items, count);
      team.has_ended = 1;
    }
    while (!team.has_ended) take_a_part(&team);
  }
  return result;
}

// Where a part of `size` begins: at a multiple of `unit`, or at the end.
static I edge(I size, I unit, I part, I parts) {
  return LESSER(size, PIECES(size, unit) * part / parts * unit);
}

// The C library's float functions take one number at a time; loops over these two use vectors.

// exp(x) is `(1 + result) * 2^*power`.
static inline float split_exp(float x, int32_t *power) {
  float shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  memcpy(power, &shifted, 4);
  *power -= 0x4b400000;
  float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  return r + r * r * (0.5f + r * (1.0f / 6 + r * tail));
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

static inline float tanh_float(float x) {
  int32_t power;
  float rest = split_exp(fabsf(x) > 10 ? 20 : 2 * fabsf(x), &power);
  float grown = rest * two_to(power) + (two_to(power) - 1);
  return copysignf(grown / (grown + 2), x);
}

#define exp_double exp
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
  F(where, a != 0 ? b : c)              \
  F(threshold_backward, b <= c ? 0 : a)
#define FOR_FLOATS(F)                   \
  F(div, a / b)                         \
  F(pow, pow(a, b))                     \
  F(sqrt, sqrt(a))                      \
  F(exp, TYPED(exp)(a))                 \
  F(expm1, expm1(a))                    \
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

#define OF_FLOATS(name, type) ((type) == FLOAT32 ? name##_float : name##_double)
#define OF_ANY(name, type) ((type) == INT64 ? name##_I : OF_FLOATS(name, type))

static I cost(const Product *p) { return p->m * p->n * (p->k + 16); }

static I lead_instructions(Team *team, const void *first, I count) {
  for (const I *words = first; count--; words += WORDS) {
    I type = words[1];
    if (words[0] == COPY) {
      const Copy *p = (const Copy *)words;
      in_parts(team, copy, p, p->sizes[0] * p->sizes[1] * p->sizes[2] >= 16384);
    } else if (words[0] == MAP) {
      in_parts(team, OF_ANY(map, type), words, ((const Map *)words)->size >= 8192);
    } else if (words[0] == REDUCE) {
      const Reduce *p = (const Reduce *)words;
      in_parts(team, OF_ANY(reduce, type), p, p->inner >= 32 && p->length * p->inner >= 32768);
    } else if (words[0] == INDEX) {
      if (OF_ANY(index, type)((const Index *)words)) return 1;
    } else if (words[0] == SQUARES) {
      OF_FLOATS(squares, type)((const Squares *)words);
    } else if (words[0] == ADAM) {
      const Adam *p = (const Adam *)words;
      if (*p->skips) continue;
      *p->steps += 1;
      in_parts(team, OF_FLOATS(adam, type), p, p->size >= 8192);
    } else {
      const Product *p = (const Product *)words;
      Work *work = p->by_dots ? OF_FLOATS(dots, type) : OF_FLOATS(tiles, type);
      in_parts(team, work, p, cost(p) >= 200000);
    }
  }
  return 0;
}

// Returns 0, or 1 at an index that is out of range.
I run(const I *words, I count, I threads) {
  I total = 0;
  for (const I *each = words; threads > 1 && each < words + count * WORDS; each += WORDS) {
    if (each[0] == PRODUCT) total += cost((const Product *)each);
    if (each[0] == ADAM) total += 32 * ((const Adam *)each)->size;
    if (each[0] == MAP) total += 8 * ((const Map *)each)->size;
  }
  return with_team(total < LEAST_FOR_THREADS ? 1 : threads, lead_instructions, words, count);
}
