
/* What a model keeps from call to call: its caches, which grow, and its buffers.
   This follows runtime.c in a library that has such a model. */
#include <sys/mman.h>

struct sp_memory { char* data; size_t size; };
struct sp_cache { struct sp_memory memory; int64_t rows; size_t bytes; };
/* After `size` bytes come the first `filled` of the buffers in place. The rest of those are zeros. */
struct sp_first_values { const char* data; int64_t size, filled, in_place; };

/* A call reads the buffers where they lie, and writes their new values into a block that is free.
   It adds to a cache only past its rows. So nothing is copied, and a failure changes nothing. */
struct sp_state {
  const struct sp_first_values* first;
  int cache_count, size_count;
  struct sp_cache* caches;
  int64_t* sizes; /* Those on which the shape of a cache's row depends. */
  struct sp_memory blocks[2], *buffers; /* With no buffers, they have their first values. */
  struct sp_memory in_place; /* Buffers whose rows the driver writes, and takes back if it fails. */
  atomic_int held_in;
};

/* A fork waits for this, so the child sees no state that is half changed. */
static pthread_mutex_t sp_changing = PTHREAD_MUTEX_INITIALIZER;
/* A lock holds this number, which a fork raises. So a child finds every lock free. */
static int sp_generation = 1;
static _Thread_local struct sp_state* sp_running;

static void sp_begin_change(void) { pthread_mutex_lock(&sp_changing); }
static void sp_end_change(void) { pthread_mutex_unlock(&sp_changing); }
static void sp_free_locks(void) { sp_generation++, sp_end_change(); }

__attribute__((constructor)) static void sp_start_states(void) {
  pthread_atfork(sp_begin_change, sp_end_change, sp_free_locks);
}

static int sp_try_lock(struct sp_state* state) {
  return atomic_exchange(&state->held_in, sp_generation) != sp_generation;
}

static struct sp_state* sp_lock(const void* handle) {
  while (!sp_try_lock((struct sp_state*)handle)) usleep(1);
  return (struct sp_state*)handle;
}

static int sp_unlock(struct sp_state* state, int status) {
  state->held_in = 0;
  return status;
}

/* The system moves the pages and copies no byte. A page takes memory only once it is written. */
static int sp_resize(struct sp_memory* memory, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  void* data = NULL;
  size = (size + page - 1) / page * page;
  sp_begin_change();
  if (size && memory->data)
    data = mremap(memory->data, memory->size, size, MREMAP_MAYMOVE);
  else if (size)
    data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  else if (memory->data)
    munmap(memory->data, memory->size);
  if (data != MAP_FAILED) *memory = (struct sp_memory){data, size};
  sp_end_change();
  return data != MAP_FAILED;
}

static int sp_make_room(struct sp_memory* memory, size_t size) {
  if (size <= memory->size) return 1;
  return (size < 2 * memory->size && sp_resize(memory, 2 * memory->size)) || sp_resize(memory, size);
}

static struct sp_memory* sp_free_block(struct sp_state* state) {
  return state->blocks + (state->buffers == state->blocks);
}

/* The driver asks for these three. */
const char* sp_buffers(void) {
  return sp_running->buffers ? sp_running->buffers->data : sp_running->first->data;
}
char* sp_next_buffers(void) { return sp_free_block(sp_running)->data; }
char* sp_buffers_in_place(void) { return sp_running->in_place.data; }

/* Call the kernel on a state that is locked. The n-th cache becomes the array at `places[n]`, and
   must have `lengths[n]` rows. */
static int sp_advance(struct sp_state* state, const int* places, const int64_t* lengths,
                      const int64_t* sizes, sp_kernel* kernel, int threads, struct sp_array* arrays,
                      int count) {
  for (int n = 0; n < state->size_count; n++)
    if (state->caches->rows && sizes[n] != state->sizes[n]) return SP_BAD_SIZE;
  for (int n = 0; n < state->cache_count; n++)
    if (lengths[n] != state->caches[n].rows) return SP_BAD_SIZE;
  for (int n = 0; n < state->cache_count; n++) {
    if (!sp_make_room(&state->caches[n].memory, sp_bytes(arrays + places[n]))) return SP_NO_MEMORY;
    arrays[places[n]].data = state->caches[n].memory.data;
  }
  if (state->first && !sp_make_room(sp_free_block(state), state->first->size)) return SP_NO_MEMORY;
  if (state->first && state->first->in_place && !state->in_place.data) {
    if (!sp_resize(&state->in_place, state->first->in_place)) return SP_NO_MEMORY;
    memcpy(state->in_place.data, state->first->data + state->first->size, state->first->filled);
  }
  sp_running = state;
  int status = sp_call(kernel, threads, arrays, count);
  if (status) return status;
  sp_begin_change();
  for (int n = 0; n < state->size_count; n++) state->sizes[n] = sizes[n];
  for (int n = 0; n < state->cache_count; n++) {
    state->caches[n].rows = arrays[places[n]].shape[0];
    state->caches[n].bytes = sp_bytes(arrays + places[n]);
  }
  if (state->first) state->buffers = sp_free_block(state);
  sp_end_change();
  return SP_OK;
}

/* Memory goes back only after a deep cut, as a few rows that are dropped soon come again. */
static void sp_keep_rows(struct sp_state* state, int64_t rows, int rewinds_buffers) {
  struct sp_cache* end = state->caches + state->cache_count;
  sp_begin_change();
  for (struct sp_cache* cache = state->caches; cache < end; cache++)
    if (rows < cache->rows) cache->bytes = cache->bytes / cache->rows * rows, cache->rows = rows;
  if (rewinds_buffers) state->buffers = NULL;
  sp_end_change();
  if (rewinds_buffers) sp_resize(&state->in_place, 0);
  for (struct sp_cache* cache = state->caches; cache < end; cache++)
    if (cache->bytes < cache->memory.size / 4) sp_resize(&cache->memory, cache->bytes);
}

static void sp_drop_memory(struct sp_state* state) {
  sp_keep_rows(state, 0, 1);
  sp_resize(&state->blocks[0], 0), sp_resize(&state->blocks[1], 0);
}

static int sp_create(void* place, const struct sp_first_values* first, int caches, int sizes) {
  if (!place) return SP_BAD_POINTER;
  size_t more = caches * sizeof(struct sp_cache) + sizes * sizeof(int64_t);
  struct sp_state* state = calloc(1, sizeof *state + more);
  memcpy(place, &state, sizeof state);
  if (!state) return SP_NO_MEMORY;
  state->first = first, state->cache_count = caches, state->size_count = sizes;
  state->caches = (struct sp_cache*)(state + 1);
  state->sizes = (int64_t*)(state->caches + caches);
  return SP_OK;
}

static void sp_destroy(void* handle) {
  if (handle) sp_drop_memory(sp_lock(handle));
  free(handle);
}

static int sp_reset(void* handle) {
  if (!handle) return SP_BAD_POINTER;
  sp_keep_rows(sp_lock(handle), 0, 1);
  return sp_unlock(handle, SP_OK);
}

static int64_t sp_length(const void* handle) {
  if (!handle) return -1;
  struct sp_state* state = sp_lock(handle);
  int64_t rows = state->caches->rows;
  sp_unlock(state, SP_OK);
  return rows;
}

static int sp_truncate(void* handle, int64_t rows) {
  if (!handle) return SP_BAD_POINTER;
  struct sp_state* state = sp_lock(handle);
  if (rows < 0 || rows > state->caches->rows) return sp_unlock(state, SP_BAD_SIZE);
  sp_keep_rows(state, rows, 0);
  return sp_unlock(state, SP_OK);
}

static int sp_fill(struct sp_memory* memory, const char* data, size_t size) {
  if (!sp_make_room(memory, size)) return 0;
  if (size) memcpy(memory->data, data, size);
  return 1;
}

static int sp_copy(const void* handle, void* place) {
  struct sp_state *state, *copy = NULL;
  if (place) memcpy(place, &copy, sizeof copy);
  if (!handle || !place) return SP_BAD_POINTER;
  state = sp_lock(handle);
  int fits = !sp_create(&copy, state->first, state->cache_count, state->size_count);
  for (int n = 0; fits && n < state->size_count; n++) copy->sizes[n] = state->sizes[n];
  for (int n = 0; fits && n < state->cache_count; n++) {
    const struct sp_cache* cache = state->caches + n;
    fits = sp_fill(&copy->caches[n].memory, cache->memory.data, cache->bytes);
    copy->caches[n].rows = cache->rows, copy->caches[n].bytes = cache->bytes;
  }
  if (fits && state->buffers)
    fits = sp_fill(copy->buffers = copy->blocks, state->buffers->data, state->first->size);
  if (fits) fits = sp_fill(&copy->in_place, state->in_place.data, state->in_place.size);
  if (fits)
    memcpy(place, &copy, sizeof copy);
  else
    sp_destroy(copy);
  return sp_unlock(state, fits ? SP_OK : SP_NO_MEMORY);
}
