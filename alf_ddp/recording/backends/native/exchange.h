// Combines the workers' rows through the memory that distributed/shared_memory.py has mapped.

enum { LINE = 64 };  // bytes of a cache line. Each semaphore has one, and each row begins at one.
enum { SMALL_TABLE = 1 << 16 };  // bytes; above it, dividing the work pays for a second wait

// One worker's view of that memory.
typedef struct {
  I rank, workers;
  char *semaphores;  // one for each sender and receiver
  char *tables;      // two take turns, so a worker can fill one while a slower one reads the other
  I table_bytes, turn;
  double spin_seconds;
  int (*sleep_for)(I sender, const char *what);  // takes the sender's signal, or fails with 1
  double *seconds;  // it adds the time that it has worked to the first, and waited to the second
} Meeting;

// Each of all workers' `rows` is put on a stack. The top two are then replaced by their `function`,
// as many times as `merges` says for that row. This worker's rows are `parts`, `[own_rows, size]`.
typedef struct {
  I kind, type, function, size, rows, first_row, own_rows;
  I *merges;
  char *parts, *out;
  Meeting *meeting;
  const char *what;
} Exchange;

static sem_t *semaphore(const Meeting *m, I sender, I receiver) {
  return (sem_t *)(m->semaphores + (sender * m->workers + receiver) * LINE);
}

// Returns 0 once all workers have called this. What they wrote before can then be read.
static int meet(Meeting *m, const char *what) {
  for (I other = 0; other < m->workers; other++)
    if (other != m->rank) sem_post(semaphore(m, m->rank, other));
  double start = now();
  int has_failed = 0;
  for (I other = 0; other < m->workers && !has_failed; other++)
    while (other != m->rank && sem_trywait(semaphore(m, other, m->rank))) {
      if (now() - start >= m->spin_seconds) {
        has_failed = m->sleep_for(other, what);
        break;
      }
      sched_yield();
    }
  double waited = now() - start;
  m->seconds[0] -= waited;
  m->seconds[1] += waited;
  return has_failed;
}

static char *next_table(Meeting *m) { return m->tables + (m->turn ^= 1) * m->table_bytes; }

// The bytes from `start` to `stop` of the rows, which lie `stride` bytes apart in `table`.
static void combine(const Exchange *p, char *out, char *table, I stride, I start, I stop) {
  enum { CHUNK = 2048, DEPTH_OF_STACK = 32 };
  char sums[DEPTH_OF_STACK][CHUNK] __attribute__((aligned(LINE)));
  for (; start < stop; start += CHUNK) {
    I size = LESSER(CHUNK, stop - start) / bytes_of(p->type), depth = 0;
    void *stack[DEPTH_OF_STACK];
    for (I row = 0; row < p->rows; row++) {
      stack[depth++] = table + row * stride + start;
      for (I merge = 0; merge < p->merges[row]; merge++) {
        depth--;
        void *sum = row == p->rows - 1 && depth == 1 ? out + start : sums[depth - 1];
        Map map = {MAP, p->type, p->function, size, 0, sum, {stack[depth - 1], stack[depth]}};
        OF_ANY(map, p->type)(&map, 0, 1);
        stack[depth - 1] = sum;
      }
    }
  }
}

// Returns 0, or 1 if a worker has not come.
static int exchange(const Exchange *p) {
  Meeting *m = p->meeting;
  double began = now();
  I total = p->size * bytes_of(p->type), most = m->table_bytes / p->rows / LINE * LINE;
  for (I start = 0; start < total; start += most) {
    I bytes = LESSER(most, total - start), stride = PIECES(bytes, LINE) * LINE;
    char *table = next_table(m), *out = p->out + start;
    for (I row = 0; row < p->own_rows; row++)
      memcpy(table + (p->first_row + row) * stride, p->parts + row * total + start, bytes);
    if (meet(m, p->what)) return 1;
    if (m->workers == 2 || p->rows * bytes <= SMALL_TABLE) {
      combine(p, out, table, stride, 0, bytes);
      continue;
    }
    // Each worker combines one slice, and so reads no more than in an all-reduce.
    char *result = next_table(m);
    I first = edge(bytes, LINE, m->rank, m->workers);
    combine(p, result, table, stride, first, edge(bytes, LINE, m->rank + 1, m->workers));
    if (meet(m, p->what)) return 1;
    memcpy(out, result, bytes);
  }
  m->seconds[0] += now() - began;
  return 0;
}
