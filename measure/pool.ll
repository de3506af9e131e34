; The threads that run kernels' parallel loops. This is LLVM's IR, so that it needs no C compiler.
; `pool.py` fills in each dollar sign, and describes the fields of a Pool, a Worker and a Job.
; It puts `cpu_limits.ll` before this.
;
; Every library holds a copy of this code, and all copies in a process share one Pool. Unlike TVM's
; own pool it pins no thread, starts afresh in a forked child, and gives way to OpenMP's team.

declare i32 @getpid()
declare ptr @valloc(i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memset(ptr, i32, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @__sched_cpucount(i64, ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_wait(ptr)
declare i32 @sigfillset(ptr)
declare i64 @pthread_self()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_getaffinity_np(i64, i64, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
; A small host may have only a part of TVM's runtime.
declare extern_weak void @TVMFFIErrorMoveFromRaised(ptr)
declare extern_weak void @TVMFFIErrorSetRaised(ptr)
declare extern_weak i32 @TVMFFIObjectDecRef(ptr)
declare extern_weak ptr @TVMFFIGetTypeAttrColumn(ptr)
declare extern_weak i32 @TVMFFITypeRegisterAttr(i32, ptr, ptr)

@the_pool = internal global ptr null
@started_workers = internal global i1 false
; The loops whose last launch was long, each at a hash of its address.
@long_loops = internal global [1024 x ptr] zeroinitializer
@tvm_variable = private constant [16 x i8] c"TVM_NUM_THREADS\00"
@openmp_variable = private constant [16 x i8] c"OMP_NUM_THREADS\00"
@spin_variable = private constant [27 x i8] c"TVM_THREAD_POOL_SPIN_COUNT\00"
; The number in this name changes with the fields, or with the way in which they are used.
@key_text = private constant [19 x i8] c"searchpolicy.pool.2"
@key = private constant { ptr, i64 } { ptr @key_text, i64 19 }

; The first copy leaves the Pool in TVM's registry, as an attribute of the type Object (64).
define internal void @find_pool() {
  %value = alloca { i64, ptr }
  %has_registry = icmp ne ptr @TVMFFIGetTypeAttrColumn, null
  br i1 %has_registry, label %look, label %make
look:
  %column = call ptr @TVMFFIGetTypeAttrColumn(ptr @key)
  %is_there = icmp ne ptr %column, null
  br i1 %is_there, label %share, label %make
share:
  %facts = load { ptr, i32, i32 }, ptr %column
  %values = extractvalue { ptr, i32, i32 } %facts, 0
  %first_type = extractvalue { ptr, i32, i32 } %facts, 2
  %row = sub i32 64, %first_type
  %cell = getelementptr { i64, ptr }, ptr %values, i32 %row, i32 1
  %shared = load ptr, ptr %cell
  store ptr %shared, ptr @the_pool
  ret void
make:
  %new = call ptr @valloc(i64 $POOL_BYTES)
  call ptr @memset(ptr %new, i32 0, i64 $POOL_BYTES)
  store ptr %new, ptr @the_pool
  call void @obey_tvms_variables(ptr %new)
  call void @make_pid_page(ptr %new)
  br i1 %has_registry, label %publish, label %done
publish:
  %opaque_pointer = insertvalue { i64, ptr } { i64 4, ptr null }, ptr %new, 1
  store { i64, ptr } %opaque_pointer, ptr %value
  call i32 @TVMFFITypeRegisterAttr(i32 64, ptr @key, ptr %value)
  br label %done
done:
  ret void
}

; A fork shows in the process's id. Asking for that would double the cost of a launch, so it is kept
; in a page that Linux clears in a child (MADV_WIPEONFORK, 18).
define internal void @make_pid_page(ptr %pool) {
  $pool
  %page = call ptr @mmap(ptr null, i64 4, i32 3, i32 34, i32 -1, i64 0)
  %refusal = call i32 @madvise(ptr %page, i64 4, i32 18)
  %is_taken = icmp eq i32 %refusal, 0
  ; An emulator may accept any advice, and follow none.
  %refusal_of_nonsense = call i32 @madvise(ptr %page, i64 4, i32 -1)
  %is_heeded = icmp ne i32 %refusal_of_nonsense, 0
  %is_wiped = and i1 %is_taken, %is_heeded
  %usable = select i1 %is_wiped, ptr %page, ptr null
  store ptr %usable, ptr %pool.pid_page
  ret void
}

define internal i32 @process_id(ptr %pool) {
  $pool
  %page = load ptr, ptr %pool.pid_page
  %has_page = icmp ne ptr %page, null
  br i1 %has_page, label %look, label %ask
look:
  %kept = load atomic i32, ptr %page monotonic, align 4
  %is_known = icmp ne i32 %kept, 0
  br i1 %is_known, label %known, label %ask
known:
  ret i32 %kept
ask:
  %pid = call i32 @getpid()
  br i1 %has_page, label %keep, label %done
keep:
  store atomic i32 %pid, ptr %page monotonic, align 4
  br label %done
done:
  ret i32 %pid
}

; How many threads to use

define internal void @obey_tvms_variables(ptr %pool) {
  $pool
  %asked = call i32 @number_in(ptr @tvm_variable, i32 0)
  store i32 %asked, ptr %pool.asked_threads
  %yields = call i32 @number_in(ptr @spin_variable, i32 $YIELDS_AWAKE)
  store i32 %yields, ptr %pool.yields_awake
  ret void
}

; Where Python has not configured the pool for this process, go by its affinity and environment.
; What Python found for a parent still limits a forked child.
define internal void @configure(ptr %pool, i32 %pid) {
  $pool
  ; Other threads may be here too, and write the same values.
  %mask = alloca [16 x i64]
  store [16 x i64] zeroinitializer, ptr %mask
  call i32 @sched_getaffinity(i32 %pid, i64 128, ptr %mask)
  call void @add_openmp_places(ptr %mask)
  %all = load [16 x i64], ptr %mask
  store [16 x i64] %all, ptr %pool.cpus
  %cpus = call i32 @__sched_cpucount(i64 128, ptr %mask)
  %quota = call i32 @cpu_quota()
  %for_openmp = call i32 @number_in(ptr @openmp_variable, i32 0)
  %inherited = load i32, ptr %pool.most_threads
  %possible = call i32 @tighter(i32 %cpus, i32 %quota)
  %allowed = call i32 @tighter(i32 %possible, i32 %for_openmp)
  %most = call i32 @tighter(i32 %allowed, i32 %inherited)
  store i32 %most, ptr %pool.most_threads
  store atomic i32 %pid, ptr %pool.configured_in release, align 4
  ret void
}

define internal i32 @thread_count(ptr %pool, i32 %pid, i32 %tuned) {
  $pool
  %configured_in = load atomic i32, ptr %pool.configured_in acquire, align 4
  %is_configured = icmp eq i32 %configured_in, %pid
  br i1 %is_configured, label %choose, label %first_time
first_time:
  call void @configure(ptr %pool, i32 %pid)
  br label %choose
choose:
  %most = load i32, ptr %pool.most_threads
  %asked = load i32, ptr %pool.asked_threads
  %usual = call i32 @tighter(i32 %tuned, i32 %most)
  %is_asked = icmp ne i32 %asked, 0
  %wanted = select i1 %is_asked, i32 %asked, i32 %usual
  %count = call i32 @tighter(i32 %wanted, i32 $MOST_THREADS)
  ret i32 %count
}

; Tasks

; TVM keeps an error with the thread that raised it, so the job carries one to the caller.
define internal void @run_slice(ptr %job, i32 %index) {
  $job
  %raised = alloca ptr
  %loop = load ptr, ptr %job.loop
  %closure = load ptr, ptr %job.closure
  %status = call i32 %loop(i32 %index, ptr %job.barrier, ptr %closure)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %report, label %done
report:
  store atomic i32 -1, ptr %job.status monotonic, align 4
  store ptr null, ptr %raised
  call void @TVMFFIErrorMoveFromRaised(ptr %raised)
  %error = load ptr, ptr %raised
  %earlier = atomicrmw xchg ptr %job.error, ptr %error seq_cst
  call i32 @TVMFFIObjectDecRef(ptr %earlier)
  br label %done
done:
  ret void
}

; A short loop has one slice for each thread. A long one has many, and a thread that has run its own
; takes the later half of another's, as a core may be slow, or be shared. A range of slices is a word
; with its start in the low half and its end in the high, and has a cache line to itself.
; A thief may carry slices to where another has just looked, so all look again after any theft.
define internal void @run_task(ptr %job, i32 %index) {
start:
  $job
  %thefts_seen = alloca i32
  store i32 0, ptr %thefts_seen
  %counters = load ptr, ptr %job.barrier
  %thefts = getelementptr i8, ptr %counters, i64 32  ; A barrier uses only the line's first word.
  %ranges = load ptr, ptr %job.ranges
  %threads = load i32, ptr %job.threads
  %own = getelementptr [64 x i8], ptr %ranges, i32 %index
  %is_whole = icmp eq ptr %ranges, null
  br i1 %is_whole, label %whole, label %look
whole:
  call void @run_slice(ptr %job, i32 %index)
  ret void
look:
  %away = phi i32 [0, %start], [0, %run], [0, %keep], [0, %take], [%away, %steal], [%further, %next], [0, %again]
  %sum = add i32 %index, %away
  %owner = urem i32 %sum, %threads
  %at = getelementptr [64 x i8], ptr %ranges, i32 %owner
  %range = load atomic i64, ptr %at monotonic, align 8
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %has_some = icmp ult i64 %first, %end
  br i1 %has_some, label %found, label %next
found:
  %is_own = icmp eq i32 %away, 0
  br i1 %is_own, label %take, label %steal
take:
  %rest = add i64 %range, 1
  %taking = cmpxchg ptr %at, i64 %range, i64 %rest monotonic monotonic
  %has_taken = extractvalue { i64, i1 } %taking, 1
  br i1 %has_taken, label %run, label %look
run:
  %slice = trunc i64 %first to i32
  call void @run_slice(ptr %job, i32 %slice)
  br label %look
steal:
  %both = add i64 %first, %end
  %middle = lshr i64 %both, 1
  %left = call i64 @range_of(i64 %first, i64 %middle)
  %stealing = cmpxchg ptr %at, i64 %range, i64 %left monotonic monotonic
  %has_stolen = extractvalue { i64, i1 } %stealing, 1
  br i1 %has_stolen, label %keep, label %look
keep:
  %stolen = call i64 @range_of(i64 %middle, i64 %end)
  store atomic i64 %stolen, ptr %own monotonic, align 8
  atomicrmw add ptr %thefts, i32 1 release
  br label %look
next:
  %further = add i32 %away, 1
  %has_seen_all = icmp eq i32 %further, %threads
  br i1 %has_seen_all, label %again, label %look
again:
  %before = load i32, ptr %thefts_seen
  %now = load atomic i32, ptr %thefts acquire, align 4
  store i32 %now, ptr %thefts_seen
  %is_quiet = icmp eq i32 %now, %before
  br i1 %is_quiet, label %done, label %look
done:
  ret void
}

define internal i64 @range_of(i64 %first, i64 %end) {
  %high = shl i64 %end, 32
  %range = or i64 %high, %first
  ret i64 %range
}

define internal void @cut_into_slices(ptr %job, ptr %ranges, i32 %threads) {
start:
  $job
  %slices = mul i32 %threads, $SLICES
  store i32 %slices, ptr %job.tasks
  store ptr %ranges, ptr %job.ranges
  br label %fill
fill:
  %thread = phi i32 [0, %start], [%next, %fill]
  %first = phi i64 [0, %start], [%end, %fill]
  %end = add i64 %first, $SLICES
  %range = call i64 @range_of(i64 %first, i64 %end)
  %at = getelementptr [64 x i8], ptr %ranges, i32 %thread
  store i64 %range, ptr %at
  %next = add i32 %thread, 1
  %is_full = icmp eq i32 %next, %threads
  br i1 %is_full, label %done, label %fill
done:
  ret void
}

define internal i64 @nanoseconds() {
  %now = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %now)
  %both = load { i64, i64 }, ptr %now
  %seconds = extractvalue { i64, i64 } %both, 0
  %rest = extractvalue { i64, i64 } %both, 1
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %rest
  ret i64 %total
}

; A posted task goes to whoever takes it first: its worker, or the caller that has done its own.
define internal i1 @take_task(ptr %worker) {
  $worker
  %order = load atomic i32, ptr %worker.order monotonic, align 4
  %is_posted = icmp eq i32 %order, $POSTED
  br i1 %is_posted, label %take, label %none
take:
  %outcome = cmpxchg ptr %worker.order, i32 $POSTED, i32 $TAKEN acquire monotonic
  %has_won = extractvalue { i32, i1 } %outcome, 1
  br i1 %has_won, label %run, label %none
run:
  %job = load ptr, ptr %worker.job
  %index = load i32, ptr %worker.index
  call void @run_task(ptr %job, i32 %index)
  ; On x86, a mere release would not wait for a kernel's non-temporal stores.
  store atomic i32 $IDLE, ptr %worker.order seq_cst, align 4
  ret i1 true
none:
  ret i1 false
}

; Placing threads. Linux may wake one on its caller's CPU, and leave the two there for seconds.

; Bar a thread from one CPU, and leave in `saved` the affinity to give back to it.
define internal void @keep_off(i64 %thread, i32 %cpu, ptr %saved) {
  %others = alloca [16 x i64]
  call i32 @pthread_getaffinity_np(i64 %thread, i64 128, ptr %saved)
  %all = load [16 x i64], ptr %saved
  store [16 x i64] %all, ptr %others
  call void @set_cpu(ptr %others, i32 %cpu, i1 false)
  call i32 @pthread_setaffinity_np(i64 %thread, i64 128, ptr %others)
  ret void
}

define internal void @step_aside(i32 %callers_cpu) {
  %saved = alloca [16 x i64]
  %cpu = call i32 @sched_getcpu()
  %is_beside = icmp eq i32 %cpu, %callers_cpu
  br i1 %is_beside, label %move, label %done
move:
  %self = call i64 @pthread_self()
  store [16 x i64] zeroinitializer, ptr %saved
  call void @keep_off(i64 %self, i32 %cpu, ptr %saved)
  call i32 @pthread_setaffinity_np(i64 %self, i64 128, ptr %saved)
  br label %done
done:
  ret void
}

; Workers

; It starts asleep. After a task it watches for the next, and yields between its looks.
define internal ptr @work(ptr %worker) {
  $worker
  %pool = load ptr, ptr @the_pool
  $pool
  %yields_awake = load i32, ptr %pool.yields_awake
  %self = call i64 @pthread_self()
  br label %sleep
sleep:
  %interrupted = call i32 @sem_wait(ptr %worker.alarm)
  %is_woken = icmp eq i32 %interrupted, 0
  br i1 %is_woken, label %wake, label %sleep
wake:
  call i32 @pthread_setaffinity_np(i64 %self, i64 128, ptr %worker.cpus)
  br label %awake
awake:
  br label %watch
watch:
  %looks = phi i64 [0, %awake], [%more_looks, %idle], [%more_looks, %stay]
  %has_run = call i1 @take_task(ptr %worker)
  br i1 %has_run, label %awake, label %idle
idle:
  %more_looks = add i64 %looks, 1
  %since_yield = urem i64 %more_looks, $LOOKS_A_YIELD
  %is_due = icmp eq i64 %since_yield, 0
  br i1 %is_due, label %yield, label %watch
yield:
  call i32 @sched_yield()
  %order = load atomic i32, ptr %worker.order monotonic, align 4
  %must_stop = icmp eq i32 %order, $STOP
  br i1 %must_stop, label %stop, label %stay
stay:
  %callers_cpu = load atomic i32, ptr %worker.callers_cpu monotonic, align 4
  call void @step_aside(i32 %callers_cpu)
  %all_yields = udiv i64 %more_looks, $LOOKS_A_YIELD
  %yields = trunc i64 %all_yields to i32
  %is_tired = icmp uge i32 %yields, %yields_awake
  br i1 %is_tired, label %doze, label %watch
doze:
  store atomic i32 1, ptr %worker.sleeps seq_cst, align 4
  %last_order = load atomic i32, ptr %worker.order seq_cst, align 4
  %is_idle = icmp eq i32 %last_order, $IDLE
  br i1 %is_idle, label %sleep, label %get_up
get_up:
  ; If the caller has cleared the mark, it is about to ring the alarm.
  %mark = atomicrmw xchg ptr %worker.sleeps, i32 0 seq_cst
  %is_unseen = icmp eq i32 %mark, 1
  br i1 %is_unseen, label %awake, label %sleep
stop:
  ret ptr null
}

; Orders are plain stores, so that many can be on their way at once. A fence and `rouse` must follow.
define internal void @give_order(ptr %worker, i32 %order, ptr %job, i32 %cpu) {
  $worker
  store ptr %job, ptr %worker.job
  store atomic i32 %cpu, ptr %worker.callers_cpu monotonic, align 4
  store atomic i32 %order, ptr %worker.order release, align 4
  ret void
}

define internal void @rouse(ptr %worker, i32 %cpu) {
  $worker
  %mark = load atomic i32, ptr %worker.sleeps monotonic, align 4
  %is_marked = icmp eq i32 %mark, 1
  br i1 %is_marked, label %clear, label %done
clear:
  %outcome = cmpxchg ptr %worker.sleeps, i32 1, i32 0 seq_cst seq_cst
  %sleeps = extractvalue { i32, i1 } %outcome, 1
  br i1 %sleeps, label %ring, label %done
ring:
  %thread = load i64, ptr %worker.thread
  call void @keep_off(i64 %thread, i32 %cpu, ptr %worker.cpus)
  call i32 @sem_post(ptr %worker.alarm)
  br label %done
done:
  ret void
}

; Returns whether it could. Signals are left to the application's threads.
define internal i1 @start_worker(ptr %pool, i32 %index) {
  $pool
  %worker = getelementptr [$WORKER_BYTES x i8], ptr %pool.workers, i32 %index
  $worker
  %all = alloca [16 x i64]
  %before = alloca [16 x i64]
  call ptr @memset(ptr %worker, i32 0, i64 $WORKER_BYTES)
  store i32 %index, ptr %worker.index
  store i32 1, ptr %worker.sleeps
  call i32 @sem_init(ptr %worker.alarm, i32 0, i32 0)
  call i32 @sigfillset(ptr %all)
  call i32 @pthread_sigmask(i32 2, ptr %all, ptr %before)
  %lasting = load ptr, ptr %pool.lasting_work
  %runs_this_copy = icmp eq ptr %lasting, null
  %work = select i1 %runs_this_copy, ptr @work, ptr %lasting
  %error = call i32 @pthread_create(ptr %worker.thread, ptr null, ptr %work, ptr %worker)
  call i32 @pthread_sigmask(i32 2, ptr %before, ptr null)
  %has_started = icmp eq i32 %error, 0
  br i1 %has_started, label %spread, label %done
spread:
  %did_before = load i1, ptr @started_workers
  %is_in_use = or i1 %did_before, %runs_this_copy
  store i1 %is_in_use, ptr @started_workers
  %thread = load i64, ptr %worker.thread
  call i32 @pthread_setaffinity_np(i64 %thread, i64 128, ptr %pool.cpus)
  br label %done
done:
  ret i1 %has_started
}

; The lock holds a process's id, so that in a forked child it is free. The child has no workers.
define internal i1 @try_to_hold(ptr %pool, i32 %pid) {
  $pool
  %earlier = atomicrmw xchg ptr %pool.held_in, i32 %pid acquire
  %was_free = icmp ne i32 %earlier, %pid
  br i1 %was_free, label %hold, label %done
hold:
  %self = call i64 @pthread_self()
  store i64 %self, ptr %pool.holder
  %started_in = load i32, ptr %pool.started_in
  %is_new = icmp ne i32 %started_in, %pid
  br i1 %is_new, label %forget, label %done
forget:
  store i32 %pid, ptr %pool.started_in
  store i32 1, ptr %pool.size
  br label %done
done:
  ret i1 %was_free
}

define internal void @let_go(ptr %pool) {
  $pool
  store i64 0, ptr %pool.holder
  store atomic i32 0, ptr %pool.held_in release, align 4
  ret void
}

; Returns how many of `count` threads there are, the caller included.
define internal i32 @grow(ptr %pool, i32 %count) {
  $pool
  br label %test
test:
  %size = load i32, ptr %pool.size
  %is_short = icmp ult i32 %size, %count
  br i1 %is_short, label %start, label %done
start:
  %has_started = call i1 @start_worker(ptr %pool, i32 %size)
  br i1 %has_started, label %note, label %done
note:
  %larger = add i32 %size, 1
  store i32 %larger, ptr %pool.size
  br label %test
done:
  %there = call i32 @llvm.umin.i32(i32 %size, i32 %count)
  ret i32 %there
}

define internal void @await(ptr %worker) {
start:
  $worker
  br label %watch
watch:
  %looks = phi i32 [0, %start], [%more_looks, %busy], [0, %yield]
  %order = load atomic i32, ptr %worker.order acquire, align 4
  %is_idle = icmp eq i32 %order, $IDLE
  br i1 %is_idle, label %done, label %busy
busy:
  %more_looks = add i32 %looks, 1
  %is_due = icmp eq i32 %more_looks, $LOOKS_A_YIELD
  br i1 %is_due, label %yield, label %watch
yield:
  call i32 @sched_yield()
  br label %watch
done:
  ret void
}

define internal void @share_out(ptr %pool, ptr %job, i32 %wanted) {
start:
  $pool
  $job
  %count = call i32 @grow(ptr %pool, i32 %wanted)
  ; The slices of a thread that did not start are left for the others to take.
  %ranges = load ptr, ptr %job.ranges
  %is_whole = icmp eq ptr %ranges, null
  %slices = load i32, ptr %job.tasks
  %tasks = select i1 %is_whole, i32 %count, i32 %slices
  store i32 %tasks, ptr %job.tasks
  %cpu = load i32, ptr %job.callers_cpu
  %first = getelementptr [$WORKER_BYTES x i8], ptr %pool.workers, i32 1
  %end = getelementptr [$WORKER_BYTES x i8], ptr %pool.workers, i32 %count
  %is_alone = icmp eq i32 %count, 1
  br i1 %is_alone, label %run, label %post
post:
  %a = phi ptr [%first, %start], [%after_a, %post]
  call void @give_order(ptr %a, i32 $POSTED, ptr %job, i32 %cpu)
  %after_a = getelementptr i8, ptr %a, i64 $WORKER_BYTES
  %all_posted = icmp eq ptr %after_a, %end
  br i1 %all_posted, label %posted, label %post
posted:
  fence seq_cst
  br label %wake
wake:
  %sleeper = phi ptr [%first, %posted], [%after_sleeper, %wake]
  call void @rouse(ptr %sleeper, i32 %cpu)
  %after_sleeper = getelementptr i8, ptr %sleeper, i64 $WORKER_BYTES
  %all_awake = icmp eq ptr %after_sleeper, %end
  br i1 %all_awake, label %run, label %wake
run:
  call void @run_task(ptr %job, i32 0)
  br i1 %is_alone, label %done, label %help
help:
  %b = phi ptr [%first, %run], [%after_b, %help]
  call i1 @take_task(ptr %b)
  %after_b = getelementptr i8, ptr %b, i64 $WORKER_BYTES
  %all_taken = icmp eq ptr %after_b, %end
  br i1 %all_taken, label %wait, label %help
wait:
  %c = phi ptr [%first, %help], [%after_c, %wait]
  call void @await(ptr %c)
  %after_c = getelementptr i8, ptr %c, i64 $WORKER_BYTES
  %all_done = icmp eq ptr %after_c, %end
  br i1 %all_done, label %done, label %wait
done:
  ret void
}

; Before this copy is unloaded, end the workers that may run its code. The next launch starts more.
define internal void @stop_workers() {
  %pool = load ptr, ptr @the_pool
  $pool
  %pid = call i32 @getpid()
  %self = call i64 @pthread_self()
  %has_workers = load i1, ptr @started_workers
  br i1 %has_workers, label %hold, label %done
hold:
  %is_held = call i1 @try_to_hold(ptr %pool, i32 %pid)
  br i1 %is_held, label %test, label %wait
wait:
  call i32 @sched_yield()
  ; A signal's handler may call exit in the middle of a launch.
  %holder = load atomic i64, ptr %pool.holder monotonic, align 8
  %is_inside = icmp eq i64 %holder, %self
  br i1 %is_inside, label %done, label %hold
test:
  %size = load i32, ptr %pool.size
  %last = sub i32 %size, 1
  %are_gone = icmp eq i32 %last, 0
  br i1 %are_gone, label %free, label %stop
stop:
  %worker = getelementptr [$WORKER_BYTES x i8], ptr %pool.workers, i32 %last
  $worker
  %cpu = call i32 @sched_getcpu()
  call void @give_order(ptr %worker, i32 $STOP, ptr null, i32 %cpu)
  fence seq_cst
  call void @rouse(ptr %worker, i32 %cpu)
  %thread = load i64, ptr %worker.thread
  call i32 @pthread_join(i64 %thread, ptr null)
  store i32 %last, ptr %pool.size
  br label %test
free:
  call void @let_go(ptr %pool)
  br label %done
done:
  ret void
}

; OpenMP. Its idle threads spin without yielding, so any others beside them would be slow.

; The threads that OpenMP would use, or 0 if this process has none that is fit to be used.
define internal i32 @openmp_threads(ptr %pool, i32 %pid) {
  $pool
  %openmp_in = load atomic i32, ptr %pool.openmp_in acquire, align 4
  %is_fit = icmp eq i32 %openmp_in, %pid
  br i1 %is_fit, label %ask, label %none
ask:
  %function = load ptr, ptr %pool.omp_get_max_threads
  %count = call i32 %function()
  ret i32 %count
none:
  ret i32 0
}

define internal i1 @has_team(ptr %pool) {
  $pool
  %offset = load i64, ptr %pool.team_offset
  %is_known = icmp ne i64 %offset, 0
  br i1 %is_known, label %look, label %assume
look:
  %self = call i64 @pthread_self()
  %address = add i64 %self, %offset
  %at = inttoptr i64 %address to ptr
  %team = load ptr, ptr %at
  %exists = icmp ne ptr %team, null
  ret i1 %exists
assume:
  ret i1 true
}

; The team may have more members than the job has tasks, or fewer.
define internal void @member(ptr %job) {
start:
  %pool = load ptr, ptr @the_pool
  $pool
  $job
  %which = load ptr, ptr %pool.omp_get_thread_num
  %how_many = load ptr, ptr %pool.omp_get_num_threads
  %first = call i32 %which()
  %members = call i32 %how_many()
  %tasks = load i32, ptr %job.threads
  %is_caller = icmp eq i32 %first, 0
  br i1 %is_caller, label %test, label %place
place:
  %callers_cpu = load i32, ptr %job.callers_cpu
  call void @step_aside(i32 %callers_cpu)
  br label %test
test:
  %index = phi i32 [%first, %start], [%first, %place], [%next, %run]
  %is_task = icmp ult i32 %index, %tasks
  br i1 %is_task, label %run, label %done
run:
  call void @run_task(ptr %job, i32 %index)
  %next = add i32 %index, %members
  br label %test
done:
  ret void
}

; What a kernel calls

define internal i32 @launch(ptr %loop, ptr %closure, i32 %unused) {
  %pool = load ptr, ptr @the_pool
  $pool
  %job = alloca [$JOB_BYTES x i8], align 64
  $job
  %pid = call i32 @process_id(ptr %pool)
  %in_team = call i32 @openmp_threads(ptr %pool, i32 %pid)
  %in_pool = call i32 @thread_count(ptr %pool, i32 %pid, i32 $TUNED_THREADS)
  %has_openmp = icmp ne i32 %in_team, 0
  %is_asked_to_obey = load i1, ptr @obeys_openmp
  %obeys_openmp = and i1 %has_openmp, %is_asked_to_obey
  %count = select i1 %obeys_openmp, i32 %in_team, i32 %in_pool
  ; TVM's barrier counts in a cache line for each task.
  %tasks = zext i32 %count to i64
  %counter_bytes = mul i64 %tasks, 64
  %counters = alloca i8, i64 %counter_bytes, align 64
  call ptr @memset(ptr %counters, i32 0, i64 %counter_bytes)
  %cpu = call i32 @sched_getcpu()
  store ptr %loop, ptr %job.loop
  store ptr %closure, ptr %job.closure
  store ptr %counters, ptr %job.barrier
  store i32 %count, ptr %job.tasks
  store i32 %cpu, ptr %job.callers_cpu
  store i32 0, ptr %job.status
  store ptr null, ptr %job.error
  store i32 %count, ptr %job.threads
  store ptr null, ptr %job.ranges
  %ranges = alloca i8, i64 %counter_bytes, align 64
  %address = ptrtoint ptr %loop to i64
  %mixed = mul i64 %address, -7046029254386353131
  %hash = lshr i64 %mixed, 54
  %memory = getelementptr ptr, ptr @long_loops, i64 %hash
  %is_serial = icmp eq i32 %count, 1
  br i1 %is_serial, label %alone, label %recall
recall:
  %started = call i64 @nanoseconds()
  %mark = load atomic ptr, ptr %memory monotonic, align 8
  %was_long = icmp eq ptr %mark, %loop
  br i1 %was_long, label %cut, label %parallel
cut:
  call void @cut_into_slices(ptr %job, ptr %ranges, i32 %count)
  br label %parallel
parallel:
  %team_suffices = icmp uge i32 %in_team, %count
  br i1 %team_suffices, label %maybe_on_team, label %maybe_on_pool
maybe_on_team:
  %has_team = call i1 @has_team(ptr %pool)
  %takes_team = or i1 %has_team, %obeys_openmp
  br i1 %takes_team, label %on_team, label %maybe_on_pool
on_team:
  ; A team of any but the default size would end some of its threads, and start them again.
  %parallel_region = load ptr, ptr %pool.GOMP_parallel
  call void %parallel_region(ptr @member, ptr %job, i32 0, i32 0)
  br label %remember
maybe_on_pool:
  %is_held = call i1 @try_to_hold(ptr %pool, i32 %pid)
  br i1 %is_held, label %on_pool, label %alone
on_pool:
  call void @share_out(ptr %pool, ptr %job, i32 %count)
  call void @let_go(ptr %pool)
  br label %remember
remember:
  %ended = call i64 @nanoseconds()
  %taken = sub i64 %ended, %started
  %for_threads = mul i64 %tasks, $LONGER_A_THREAD
  %long = add i64 %for_threads, $LONG_LAUNCH
  %is_long = icmp sgt i64 %taken, %long
  ; A barrier waits for all tasks, so each of those needs a thread of its own.
  %barriers = load i32, ptr %counters
  %has_no_barrier = icmp eq i32 %barriers, 0
  %may_be_cut = and i1 %is_long, %has_no_barrier
  %new_mark = select i1 %may_be_cut, ptr %loop, ptr null
  %changes = xor i1 %may_be_cut, %was_long
  br i1 %changes, label %note, label %finish
note:
  store atomic ptr %new_mark, ptr %memory monotonic, align 8
  br label %finish
alone:
  store i32 1, ptr %job.tasks
  call void @run_slice(ptr %job, i32 0)
  br label %finish
finish:
  %status = load i32, ptr %job.status
  %error = load ptr, ptr %job.error
  %has_error = icmp ne ptr %error, null
  br i1 %has_error, label %raise, label %done
raise:
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  br label %done
done:
  ret i32 %status
}
