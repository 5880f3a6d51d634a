// The random numbers of common/randomness.py, which has the same in NumPy.

enum { UNIFORM, GUMBEL, NORMAL };

// `Noise.counters`. Each member has `steps` rows of the result, and time comes first.
typedef struct {
  uint64_t key[2];
  I step, turns;
  struct {
    I slot, turn;
  } members[];
} Counters;

// Fills `out`, `[steps, members, size]`, for the members from `first` on.
typedef struct {
  I kind, type, function, steps, first, members, size, position;
  void *out;
  const Counters *counters;
} Noise;

// Philox4x64-10 (Salmon et al., 2011). It turns a counter into four random words, in place.
static inline void philox(uint64_t words[4], const uint64_t key[2]) {
  uint64_t a = words[0], b = words[1], c = words[2], d = words[3], low = key[0], high = key[1];
  _Pragma("GCC unroll 10") for (int round = 0; round < 10; round++) {
    __uint128_t first = (__uint128_t)a * 0xD2E7470EE14C6C93;
    __uint128_t second = (__uint128_t)c * 0xCA5A826395121157;
    a = (uint64_t)(second >> 64) ^ b ^ low;
    c = (uint64_t)(first >> 64) ^ d ^ high;
    b = second;
    d = first;
    low += 0x9E3779B97F4A7C15;
    high += 0xBB67AE8584CAA73B;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

static inline double as_uniform(uint64_t word) { return ((I)(word >> 12) + 0.5) * 0x1p-52; }

static void noise(const void *arguments, I part, I parts) {
  const Noise *p = arguments;
  const Counters *c = p->counters;
  I counts_per_slot = PIECES(c->turns * p->steps * p->size, 4), count = 0;
  uint64_t words[2][4];  // of `count`. A normal value takes two uniform ones.
  for (I i = edge(p->members, 1, part, parts); i < edge(p->members, 1, part + 1, parts); i++) {
    I slot = c->members[p->first + i].slot, turn = c->members[p->first + i].turn;
    // NumPy advances its counter before each use, so the first word is number 4.
    I word = 4 * (slot * counts_per_slot + 1) + turn * p->steps * p->size;
    for (I step = 0; step < p->steps; step++)
      for (I j = 0; j < p->size; j++, word++) {
        if (word >> 2 != count) {
          count = word >> 2;
          for (int n = 0; n <= (p->function == NORMAL); n++) {
            words[n][0] = count, words[n][1] = 0, words[n][2] = p->position + n;
            words[n][3] = c->step;
            philox(words[n], c->key);
          }
        }
        double value = as_uniform(words[0][word & 3]);
        if (p->function == GUMBEL) value = -log(-log(value));
        if (p->function == NORMAL)
          value = sqrt(-2 * log(value)) * cos(2 * M_PI * as_uniform(words[1][word & 3]));
        I place = (step * p->members + i) * p->size + j;
        if (p->type == FLOAT32)
          ((float *)p->out)[place] = value;
        else
          ((double *)p->out)[place] = value;
      }
  }
}
