/* All that TVM's kernels need at run time: threads and scratch memory.
   The generated functions are appended to this text. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SP_OK, SP_UNSUPPORTED_CPU, SP_BAD_SIZE, SP_BAD_POINTER, SP_NO_MEMORY, SP_BAD_INDEX,
       SP_DAMAGED };
enum { SP_MOST_THREADS = 256, SP_MOST_ARENAS = 1024, SP_MOST_BLOCKS = 64, SP_LINE = 64 };
/* A worker stays awake this long after a task, as a model's next kernel usually follows at once. */
enum { SP_AWAKE_NANOSECONDS = 1000000, SP_SPINS = 512 };

/* Scratch memory. Blocks are kept, as fresh ones would fault in again on every call. A thread
   takes an arena of them for one call or task, and prefers the one that it had last. */

struct sp_block { void* memory; size_t size; int in_use; };
static struct sp_arena {
  _Alignas(SP_LINE) atomic_int is_taken, was_used;
  struct sp_block blocks[SP_MOST_BLOCKS];
} sp_arenas[SP_MOST_ARENAS];
static _Thread_local struct sp_arena *sp_arena, *sp_last_arena;

static int sp_take_arena(struct sp_arena* arena) {
  return arena && !arena->is_taken && !atomic_exchange(&arena->is_taken, 1);
}

static struct sp_arena* sp_find_arena(void) {
  if (sp_take_arena(sp_last_arena)) return sp_last_arena;
  for (struct sp_arena* arena = sp_arenas; arena < sp_arenas + SP_MOST_ARENAS; arena++)
    if (sp_take_arena(arena)) return arena->was_used = 1, sp_last_arena = arena;
  return NULL;
}

/* After a failure, a kernel returns without freeing anything. */
static void sp_return_arena(int has_failed) {
  if (!sp_arena) return;
  for (int n = 0; has_failed && n < SP_MOST_BLOCKS; n++) sp_arena->blocks[n].in_use = 0;
  atomic_store_explicit(&sp_arena->is_taken, 0, memory_order_release);
  sp_arena = NULL;
}

static void* sp_allocate(int device, int index, uint64_t size, int type, int bits) {
  struct sp_block *fit = NULL, *spare = NULL;
  if (!sp_arena) sp_arena = sp_find_arena();
  for (int n = 0; sp_arena && n < SP_MOST_BLOCKS; n++) {
    struct sp_block* block = &sp_arena->blocks[n];
    if (block->in_use) continue;
    if (block->memory && block->size >= size && (!fit || block->size < fit->size)) fit = block;
    if (!spare || block->size > spare->size) spare = block;
    if (!block->memory && !block->size && fit) break;
  }
  if (!fit) {
    void* memory = aligned_alloc(SP_LINE, (size / SP_LINE + 1) * SP_LINE);
    if (!spare || !memory) return memory;
    free(spare->memory);
    *(fit = spare) = (struct sp_block){memory, size, 0};
  }
  fit->in_use = 1;
  return fit->memory;
}

static int sp_free(int device, int index, void* memory) {
  for (int n = 0; sp_arena && n < SP_MOST_BLOCKS; n++)
    if (sp_arena->blocks[n].memory == memory) return sp_arena->blocks[n].in_use = 0;
  free(memory);
  return 0;
}

/* Threads. */

struct sp_group { void* barrier; int32_t tasks; };
typedef int sp_loop(int task, struct sp_group* group, void* closure);
/* The slices that a thread has yet to run: the first in the low half, and their end in the high. */
struct sp_range { _Alignas(SP_LINE) _Atomic uint64_t left; };
struct sp_job {
  sp_loop* loop;
  void* closure;
  struct sp_group group;
  atomic_int failure;
  int threads;
  struct sp_range* ranges;
  atomic_int thefts;
};
typedef void sp_parallel_for(void* context, int count, void (*task)(void*, int), void* data);

enum { SP_IDLE, SP_POSTED, SP_TAKEN };
/* A loop whose last launch took this many nanoseconds has this many slices for each thread. */
enum { SP_LONG_LAUNCH = 130000, SP_LONGER_A_THREAD = 10000, SP_SLICES = 32 };
static sp_loop* sp_long_loops[1024];
static struct sp_range sp_ranges[SP_MOST_THREADS];
static struct sp_worker {
  _Alignas(SP_LINE) atomic_int state;
  atomic_int sleeps, caller_cpu;
  struct sp_job* job;
  pthread_t thread;
} sp_workers[SP_MOST_THREADS];
static pthread_mutex_t sp_sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t sp_wake = PTHREAD_COND_INITIALIZER;
static atomic_flag sp_pool_is_busy = ATOMIC_FLAG_INIT;
static atomic_int sp_is_ending;
static pthread_once_t sp_cpus_counted = PTHREAD_ONCE_INIT;
static int sp_started = 1, sp_cpus = 1, sp_chosen_threads;
static cpu_set_t sp_allowed;
static sp_parallel_for* sp_users_parallel_for;
static void* sp_users_context;
static _Thread_local int sp_tuned_threads;

/* Why this thread's code has failed. A kernel raises no error when it gets no memory. */
static _Thread_local int sp_failure;

static void sp_run_task(void* data, int index) {
  struct sp_job* job = data;
  struct sp_arena* callers = sp_arena;
  sp_failure = SP_NO_MEMORY;
  int status = job->loop(index, &job->group, job->closure);
  if (status) job->failure = sp_failure;
  if (!callers) sp_return_arena(status);
}

/* A thread that has run its slices takes the later half of another's, as a core may be slow.
   A thief may carry slices to where another has just looked, so all look again after any theft. */
static void sp_run_share(struct sp_job* job, int index) {
  if (!job->ranges) sp_run_task(job, index);
  for (int away = 0, thefts = 0; job->ranges && away < job->threads;) {
    _Atomic uint64_t* left = &job->ranges[(index + away) % job->threads].left;
    uint64_t range = *left, first = (uint32_t)range, end = range >> 32, middle = (first + end) / 2;
    if (first >= end) {
      if (++away == job->threads && thefts != job->thefts) thefts = job->thefts, away = 0;
    } else if (!away) {
      if (atomic_compare_exchange_strong(left, &range, range + 1)) sp_run_task(job, (int)first);
    } else if (atomic_compare_exchange_strong(left, &range, middle << 32 | first)) {
      job->ranges[index].left = end << 32 | middle;
      job->thefts++, away = 0;
    }
  }
}

static void sp_pause(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int64_t sp_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void sp_read_numbers(const char* pattern, const char* group, long* first, long* second) {
  char path[1100];
  snprintf(path, sizeof path, pattern, group);
  FILE* file = fopen(path, "re");
  if (file && fscanf(file, "%ld %ld", first, second) < 1) *first = 0;
  if (file) fclose(file);
}

/* Within the quota of a control group and of those above it, in either version. */
static void sp_obey_quotas(char* group) {
  for (char* end = group + strlen(group); end; end = strrchr(group, '/')) {
    long quota = 0, period = 0;
    *end = 0;
    sp_read_numbers("/sys/fs/cgroup%s/cpu.max", group, &quota, &period);
    sp_read_numbers("/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", group, &quota, &period);
    sp_read_numbers("/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", group, &period, &period);
    if (quota > 0 && period > 0 && quota / period < sp_cpus)
      sp_cpus = quota < period ? 1 : quota / period;
  }
}

/* An OpenMP that binds threads has confined the main one to the first of its places. */
__attribute__((weak)) int omp_get_num_places(void), omp_get_place_num_procs(int);
__attribute__((weak)) void omp_get_place_proc_ids(int, int*);

static void sp_count_cpus(void) {
  char line[1100], group[1000];
  if (sched_getaffinity(getpid(), sizeof sp_allowed, &sp_allowed)) return;
  for (int place = 0; omp_get_num_places && place < omp_get_num_places(); place++) {
    int count = omp_get_place_num_procs(place), cpus[count + 1];
    omp_get_place_proc_ids(place, cpus);
    while (count--) CPU_SET(cpus[count], &sp_allowed);
  }
  sp_cpus = CPU_COUNT(&sp_allowed);
  const char* asked = getenv("OMP_NUM_THREADS");
  if (asked && atoi(asked) > 0 && atoi(asked) < sp_cpus) sp_cpus = atoi(asked);
  FILE* groups = fopen("/proc/self/cgroup", "re");
  while (groups && fgets(line, sizeof line, groups))
    if (sscanf(line, "0::%999s", group) > 0 || sscanf(line, "%*d:cpu:%999s", group) > 0 ||
        sscanf(line, "%*d:cpu,cpuacct:%999s", group) > 0)
      sp_obey_quotas(group);
  if (groups) fclose(groups);
}

/* Linux may wake a worker on its caller's CPU, and leave the two there for seconds. */
static void sp_leave_cpu(int cpu) {
  cpu_set_t others = sp_allowed;
  if (cpu < 0 || cpu != sched_getcpu()) return;
  CPU_CLR(cpu, &others);
  if (CPU_COUNT(&others)) sched_setaffinity(0, sizeof others, &others);
}

static void sp_await_task(struct sp_worker* self) {
  for (int64_t start = sp_now(); sp_now() - start < SP_AWAKE_NANOSECONDS; sched_yield()) {
    for (int n = 0; n < SP_SPINS; n++, sp_pause())
      if (self->state == SP_POSTED || sp_is_ending) return;
  }
  pthread_mutex_lock(&sp_sleep_lock);
  self->sleeps = 1;
  if (self->state != SP_POSTED && !sp_is_ending) pthread_cond_wait(&sp_wake, &sp_sleep_lock);
  self->sleeps = 0;
  pthread_mutex_unlock(&sp_sleep_lock);
}

static void sp_take_task(struct sp_worker* worker) {
  if (!atomic_compare_exchange_strong(&worker->state, &(int){SP_POSTED}, SP_TAKEN)) return;
  sp_run_share(worker->job, (int)(worker - sp_workers));
  worker->state = SP_IDLE;
}

static void* sp_work(void* worker) {
  sched_setaffinity(0, sizeof sp_allowed, &sp_allowed);
  for (struct sp_worker* self = worker; !sp_is_ending; sp_take_task(self)) {
    sp_await_task(self);
    sp_leave_cpu(self->caller_cpu);
  }
  return NULL;
}

/* A worker that cannot be started only costs time: the caller takes its tasks. */
static void sp_start_workers(int count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (struct sp_worker* worker = sp_workers + sp_started; sp_started < count; worker++, sp_started++)
    if (pthread_create(&worker->thread, NULL, sp_work, worker)) worker->thread = 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void sp_wake_workers(void) {
  pthread_mutex_lock(&sp_sleep_lock);
  pthread_cond_broadcast(&sp_wake);
  pthread_mutex_unlock(&sp_sleep_lock);
}

static void sp_share_out(struct sp_job* job) {
  int count = job->threads = job->group.tasks, cpu = sched_getcpu(), any_sleeps = 0;
  sp_loop** memory = &sp_long_loops[(uintptr_t)job->loop * 0x9E3779B97F4A7C15u >> 54];
  if (*memory == job->loop) {
    job->ranges = sp_ranges, job->group.tasks *= SP_SLICES;
    for (uint64_t n = 0; n < (uint64_t)count; n++)
      sp_ranges[n].left = (n + 1) * SP_SLICES << 32 | n * SP_SLICES;
  }
  if (sp_started < count) sp_start_workers(count);
  int64_t start = sp_now();
  for (struct sp_worker* worker = sp_workers + 1; worker < sp_workers + count; worker++) {
    worker->job = job;
    atomic_store_explicit(&worker->caller_cpu, cpu, memory_order_relaxed);
    atomic_store_explicit(&worker->state, SP_POSTED, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst); /* One for all, so that the stores overlap. */
  for (int n = 1; n < count; n++) any_sleeps |= sp_workers[n].sleeps;
  if (any_sleeps) sp_wake_workers();
  sp_run_share(job, 0);
  for (int n = 1; n < count; n++)
    if (sp_workers[n].state == SP_POSTED) sp_take_task(&sp_workers[n]);
  for (int n = 1; n < count; n++)
    for (unsigned spins = 1; sp_workers[n].state != SP_IDLE; spins++)
      spins % SP_SPINS ? sp_pause() : (void)sched_yield();
  if (sp_now() - start > SP_LONG_LAUNCH + count * SP_LONGER_A_THREAD) *memory = job->loop;
  else if (*memory == job->loop) *memory = NULL;
}

/* While one caller has the pool, any other works alone. */
static int sp_launch(sp_loop* loop, void* closure, int unused) {
  pthread_once(&sp_cpus_counted, sp_count_cpus);
  int usual = sp_tuned_threads < sp_cpus ? sp_tuned_threads : sp_cpus;
  int count = sp_chosen_threads > 0 ? sp_chosen_threads : usual;
  struct sp_job job = {loop, closure, {NULL, count}, 0, 0, NULL, 0};
  if (sp_users_parallel_for) {
    sp_users_parallel_for(sp_users_context, count, sp_run_task, &job);
  } else if (count > 1 && !atomic_flag_test_and_set(&sp_pool_is_busy)) {
    job.group.tasks = count < SP_MOST_THREADS ? count : SP_MOST_THREADS;
    sp_share_out(&job);
    atomic_flag_clear(&sp_pool_is_busy);
  } else {
    job.group.tasks = 1;
    sp_run_task(&job, 0);
  }
  sp_failure = job.failure ? job.failure : SP_NO_MEMORY;
  return job.failure ? -1 : 0;
}

/* A forked child has none of the workers, and may be given other CPUs. */
static void sp_forget_workers(void) {
  memset(sp_workers, 0, sizeof sp_workers);
  sp_started = 1, sp_is_ending = 0;
  sp_cpus_counted = (pthread_once_t)PTHREAD_ONCE_INIT;
  atomic_flag_clear(&sp_pool_is_busy);
  pthread_mutex_init(&sp_sleep_lock, NULL);
  pthread_cond_init(&sp_wake, NULL);
}

/* A library with weights has a function of its own by this name. */
__attribute__((weak)) const char* searchpolicy_bind_weights(void) { return NULL; }
static int sp_is_damaged;

__attribute__((constructor)) static void sp_start(void) {
  sp_is_damaged = searchpolicy_bind_weights() != NULL;
  pthread_atfork(NULL, NULL, sp_forget_workers);
}

/* This also runs at exit, when other threads may be in a call. So it ends only what it can take,
   and never gives that back. */
__attribute__((destructor)) static void sp_end_all(void) {
  if (!atomic_flag_test_and_set(&sp_pool_is_busy)) {
    sp_is_ending = 1;
    sp_wake_workers();
    for (int n = 1; n < sp_started; n++)
      if (sp_workers[n].thread) pthread_join(sp_workers[n].thread, NULL);
  }
  for (struct sp_arena* a = sp_arenas; a < sp_arenas + SP_MOST_ARENAS && a->was_used; a++)
    if (sp_take_arena(a))
      for (int n = 0; n < SP_MOST_BLOCKS; n++) free(a->blocks[n].memory);
}

/* TVM's side. */

void* __TVMBackendParallelLaunch = sp_launch;
void* __TVMBackendAllocWorkspace = sp_allocate;
void* __TVMBackendFreeWorkspace = sp_free;

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  if (!strcmp(kind, "IndexError")) sp_failure = SP_BAD_INDEX;
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

struct sp_type { uint8_t code, bits; uint16_t lanes; };
struct sp_tensor {
  void* data;
  int32_t device, index, rank;
  struct sp_type type;
  int64_t *shape, *strides, offset;
};
struct sp_value { int32_t kind, padding; void* pointer; };
typedef int sp_kernel(void* module, struct sp_value* arguments, int32_t count, struct sp_value* result);
struct sp_array { const void* data; int is_output, type_code, item_bytes, rank; int64_t* shape; };
enum { SP_CPU = 1, SP_TENSOR_POINTER = 7 };

static size_t sp_bytes(const struct sp_array* array) {
  size_t bytes = array->item_bytes;
  for (int n = 0; n < array->rank; n++) bytes *= array->shape[n];
  return bytes;
}

static int sp_are_sound(const struct sp_array* arrays, int count) {
  uintptr_t starts[count + 1], ends[count + 1];
  for (int n = 0; n < count; n++)
    starts[n] = (uintptr_t)arrays[n].data, ends[n] = starts[n] + sp_bytes(arrays + n);
  for (int a = 0; a < count; a++) {
    if (starts[a] == ends[a]) continue; /* An empty array may be anywhere, or null. */
    if (!starts[a] || starts[a] % arrays[a].item_bytes) return 0;
    for (int b = 0; arrays[a].is_output && b < count; b++)
      if (starts[a] < ends[b] && starts[b] < ends[a] && starts[b] < ends[b] && a != b) return 0;
  }
  return 1;
}

/* With no `kernel`, it copies the first array into the second. */
static int sp_call(sp_kernel* kernel, int threads, const struct sp_array* arrays, int count) {
  struct sp_tensor tensors[count + 1];
  struct sp_value values[count + 1], result = {0};
  if (!sp_are_sound(arrays, count)) return SP_BAD_POINTER;
  if (!kernel) {
    memcpy((void*)arrays[1].data, arrays->data, sp_bytes(arrays));
    return SP_OK;
  }
  for (int n = 0; n < count; n++) {
    const struct sp_array* a = &arrays[n];
    struct sp_type type = {a->type_code, 8 * a->item_bytes, 1};
    tensors[n] = (struct sp_tensor){(void*)a->data, SP_CPU, 0, a->rank, type, a->shape};
    values[n] = (struct sp_value){SP_TENSOR_POINTER, 0, &tensors[n]};
  }
  sp_tuned_threads = threads, sp_failure = SP_NO_MEMORY;
  int status = kernel(NULL, values, count, &result);
  sp_return_arena(status);
  return status ? sp_failure : SP_OK;
}
