// The threads that help the caller of `run`, who is their leader.
//
// A job is cut into parts, and each part goes to whichever thread is free. So the leader waits only
// for parts that have begun, and never for a helper that is asleep or has no core. That is why
// these are not OpenMP's threads, which must all arrive at the end of a call.

typedef void Work(const void *arguments, I part, I parts);

enum { MOST_THREADS = 256, REST_PER_LOSS = 16 };
static const double LEAST_LOSS = 5e-4;  // seconds

static struct {
  pthread_mutex_t lock;
  pthread_cond_t call_begins;
  I helpers;  // how many have been started
  Work *work;
  const void *arguments;
  I first_part;                    // of the present job. Parts are numbered on from job to job.
  _Atomic I size;                  // the threads of the present call; 0 between calls
  _Atomic I offered, taken, done;  // counts of parts
  double rests_until;              // the leader works alone until then
} team = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int take_a_part(void) {
  I part = team.taken;
  if (part >= team.offered || !atomic_compare_exchange_strong(&team.taken, &part, part + 1))
    return 0;
  team.work(team.arguments, part - team.first_part, team.size);
  team.done++;
  return 1;
}

static void *help(void *number) {
  for (;;) {
    pthread_mutex_lock(&team.lock);
    while (team.size <= (I)number) pthread_cond_wait(&team.call_begins, &team.lock);
    pthread_mutex_unlock(&team.lock);
    while (team.size > (I)number)
      if (!take_a_part()) sched_yield();
  }
  return 0;
}

// A forked process has none of its parent's threads.
static void forget_helpers(void) {
  team.helpers = team.size = team.offered = team.taken = team.done = 0;
  pthread_mutex_init(&team.lock, 0);
  pthread_cond_init(&team.call_begins, 0);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_helpers); }

// Gives the number of threads that the caller has got. That is 1 if another caller has the team.
static I gather_team(I threads) {
  if (threads == 1 || now() < team.rests_until) return 1;
  pthread_mutex_lock(&team.lock);
  if (team.size) {
    pthread_mutex_unlock(&team.lock);
    return 1;
  }
  if (team.helpers + 1 < threads) {
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, 1 << 21);  // a product packs its factors there
    for (pthread_t thread; team.helpers + 1 < LESSER(threads, MOST_THREADS); team.helpers++)
      if (pthread_create(&thread, &options, help, (void *)(team.helpers + 1))) break;
    pthread_attr_destroy(&options);
    pthread_sigmask(SIG_SETMASK, &before, 0);
  }
  threads = LESSER(threads, team.helpers + 1);
  team.size = threads > 1 ? threads : 0;
  pthread_mutex_unlock(&team.lock);
  pthread_cond_broadcast(&team.call_begins);
  return threads;
}

static void dismiss_team(I threads) {
  if (threads > 1) team.size = 0;
}

static void in_parts(I threads, Work *work, const void *arguments) {
  double start = threads == 1 ? 0 : now();
  if (threads == 1 || start < team.rests_until) return work(arguments, 0, 1);
  team.work = work;
  team.arguments = arguments;
  team.first_part = team.taken++;  // the first part is the leader's, whose cache has its rows
  team.offered += threads;
  work(arguments, 0, threads);
  team.done++;
  double alone = (now() - start) * threads;  // about what all parts would have taken
  // To yield early would hand the leader's core to another process for a whole time slice.
  for (I tries = 0; team.done < team.offered;)
    if (!take_a_part() && ++tries > 100000) sched_yield();
  // A helper that loses its core to another process holds up the job. The team then rests for so
  // long that such losses stay a small part of the time.
  double end = now(), lost = end - start - alone;
  if (lost > LEAST_LOSS) team.rests_until = end + REST_PER_LOSS * lost;
}

// Where a part of `size` begins: at a multiple of `unit`, or at the end.
static I edge(I size, I unit, I part, I parts) {
  if (part == 0 || part == parts) return part ? size : 0;  // a division takes as long as a small map
  return LESSER(size, PIECES(size, unit) * part / parts * unit);
}
