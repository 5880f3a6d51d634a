// The loops over entries of the type T. kernels.c includes this once for each type.

static void TYPED(map)(const void *arguments, I part, I parts) {
  const Map *p = arguments;
  enum { CHUNK = 256 };
  T repeated[3][CHUNK];
  I start = edge(p->size, 16, part, parts), stop = edge(p->size, 16, part + 1, parts);
  for (int j = 0; j < 3; j++)
    if (p->scalars >> j & 1)
      for (I i = 0; i < LESSER(CHUNK, stop - start); i++) repeated[j][i] = *(T *)p->inputs[j];
  for (; start < stop; start += CHUNK) {
    I size = LESSER(CHUNK, stop - start);
    T *out = (T *)p->out + start, *in[3];
    for (int j = 0; j < 3; j++)
      in[j] = p->scalars >> j & 1 || !p->inputs[j] ? repeated[j] : (T *)p->inputs[j] + start;
#define LOOP(name, value)                              \
  case MAP_##name:                                     \
    _Pragma("omp simd") for (I i = 0; i < size; i++) { \
      T a = in[0][i], b = in[1][i], c = in[2][i];      \
      out[i] = value;                                  \
    }                                                  \
    break;
    switch (p->function) {
      FOR_ANY_TYPE(LOOP)
#ifdef IS_FLOAT
      FOR_FLOATS(LOOP)
#endif
    }
  }
}

// Sixteen running sums, whatever the width of this CPU's vectors.
#define ADD_UP(total, size, term)                                       \
  {                                                                     \
    I first = 0;                                                        \
    if (size >= 32) {                                                   \
      TOTAL sums[16] = {0};                                             \
      for (; first + 16 <= size; first += 16) {                         \
        _Pragma("omp simd") for (int lane = 0; lane < 16; lane++) {     \
          I i = first + lane;                                           \
          sums[lane] += term;                                           \
        }                                                               \
      }                                                                 \
      for (int lane = 0; lane < 16; lane++) total += sums[lane];        \
    }                                                                   \
    for (I i = first; i < size; i++) total += term;                     \
  }

static void TYPED(reduce)(const void *arguments, I part, I parts) {
  const Reduce *p = arguments;
  enum { CHUNK = 256 };
  I length = p->length, inner = p->inner, function = p->function;
  I start = edge(inner, 16, part, parts), stop = edge(inner, 16, part + 1, parts);
  for (I outer = 0; outer < p->outer; outer++) {
    T *in = (T *)p->input + outer * length * inner, *out = (T *)p->out + outer * inner;
    if (function != SUM) {
      int is_least = function == ARGMIN || function == MIN;
      for (I j = start; j < stop; j++) {
        I best = 0;
        for (I i = 1; i < length; i++) {  // the first of equals wins, and NaN beats all
          T x = in[i * inner + j], y = in[best * inner + j];
          if (y == y && (x != x || (is_least ? x < y : x > y))) best = i;
        }
        if (function >= MAX)
          out[j] = in[best * inner + j];
        else
          ((I *)p->out)[outer * inner + j] = best;
      }
    } else if (inner == 1) {
      TOTAL total = 0;
      ADD_UP(total, length, in[i])
      *out = total;
    } else {
      for (I first = start; first < stop; first += CHUNK) {
        TOTAL sums[CHUNK];
        I size = LESSER(CHUNK, stop - first), i = 0;
        for (I j = 0; j < size; j++) sums[j] = 0;
        for (; i + 4 <= length; i += 4) {  // four rows add up well enough in their own type
          const T *rows = in + i * inner + first;
          _Pragma("omp simd") for (I j = 0; j < size; j++)
            sums[j] += (rows[j] + rows[inner + j]) + (rows[2 * inner + j] + rows[3 * inner + j]);
        }
        for (; i < length; i++)
          for (I j = 0; j < size; j++) sums[j] += in[i * inner + first + j];
        for (I j = 0; j < size; j++) out[first + j] = sums[j];
      }
    }
  }
}

static int TYPED(index)(const Index *p) {
  T *values = p->values;
  for (I i = 0; i < p->size; i++) {
    if (p->indices[i] < 0 || p->indices[i] >= p->limit) return 1;
    T *entry = (T *)p->table + p->offsets[i] + p->indices[i] * p->stride;
    if (p->function == GATHER)
      values[i] = *entry;
    else
      *entry = p->function == SCATTER ? values[i] : *entry + values[i];
  }
  return 0;
}

#ifdef IS_FLOAT

static void TYPED(squares)(const Squares *p) {
  T *values = p->values;
  double total = 0;
  ADD_UP(total, p->size, (double)values[i] * values[i])
  *p->total += total;
}

static void TYPED(recurrence)(const Recurrence *p) {
  I step = p->is_reversed ? -p->size : p->size;
  I start = p->is_reversed ? (p->length - 1) * p->size : 0;
  T *out = (T *)p->out + start, *values = (T *)p->values + start;
  T *factors = (T *)p->factors + start;
  for (I t = 0; t < p->length; t++, out += step, values += step, factors += step)
    for (I i = 0; i < p->size; i++) out[i] = t ? values[i] + factors[i] * out[i - step] : values[i];
}

static void TYPED(adam)(const void *arguments, I part, I parts) {
  const Adam *p = arguments;
  const AdamSettings *s = p->settings;
  T *values = p->values, *gradient = p->gradient, *mean = p->mean, *square = p->square;
  T eps = s->eps, decay = s->decay, beta2 = s->beta2;
  T kept = 1 - s->rate * s->decoupled_decay;
  T rest1 = 1 - s->beta1, rest2 = 1 - s->beta2;
  T rate = s->rate / (1 - pow(s->beta1, (double)*p->steps));
  T correction = 1 / sqrt(1 - pow(s->beta2, (double)*p->steps));
  // An unused weight's averages would stay subnormal, which many CPUs take long over.
  T tiny = sizeof(T) == 4 ? 1e-36 : 1e-300;
  I start = edge(p->size, 16, part, parts), stop = edge(p->size, 16, part + 1, parts);
#pragma omp simd
  for (I i = start; i < stop; i++) {
    T g = gradient[i] + decay * values[i];
    T m = mean[i] + rest1 * (g - mean[i]), v = beta2 * square[i] + rest2 * g * g;
    mean[i] = m = fabs(m) < tiny ? 0 : m;
    square[i] = v = v < tiny ? 0 : v;
    values[i] = kept * values[i] - rate * m / (sqrt(v) * correction + eps);
  }
}

#endif
