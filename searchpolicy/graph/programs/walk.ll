; The loop that makes a program's calls. `call_table.py` adds the tables, and a function for TVM.
;
; Its arguments are an array on the call's device, a clock or null, and then integers and pointers.
; The tables refer to `numbers`, which a call works out first: a source that is negative stands
; for the argument ~source, and any other for itself.

; A step runs if the number `value` is from `low` to `high`. If its `layer` is -1, its time counts
; for the next layer.
;             value low  high layer first count
%step = type { i32, i32, i32, i32, i32, i32 }
; An operand lies at `base` + `offset`, plus the offset of its weight if that is not -1.
;                base offset weight shape rank dtype
%operand = type { i32, i32, i32, i32, i32, i32 }
; What a step calls, and what takes its change back if it makes one.
%functions = type { ptr, ptr }
;                 steps functions operands sources weight_offset, and the counts of steps and numbers
%program = type { ptr, ptr, ptr, ptr, ptr, i32, i32 }
%tensor = type { i64, i64, i32, i32, ptr, ptr, i64 }
%value = type { i64, ptr }

declare i32 @clock_gettime(i32, ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare extern_weak void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define internal i64 @argument(ptr %args, i64 %n) {
  %at = getelementptr %value, ptr %args, i64 %n, i32 1
  %word = load i64, ptr %at
  ret i64 %word
}

define internal void @resolve(ptr %sources, i32 %count, ptr %args, ptr %numbers) {
entry:
  br label %loop
loop:
  %n = phi i32 [0, %entry], [%next, %keep]
  %from = getelementptr i64, ptr %sources, i32 %n
  %source = load i64, ptr %from
  %is_passed = icmp slt i64 %source, 0
  br i1 %is_passed, label %fetch, label %keep
fetch:
  %position = xor i64 %source, -1
  %passed = call i64 @argument(ptr %args, i64 %position)
  br label %keep
keep:
  %number = phi i64 [%source, %loop], [%passed, %fetch]
  %to = getelementptr i64, ptr %numbers, i32 %n
  store i64 %number, ptr %to
  %next = add i32 %n, 1
  %more = icmp slt i32 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}

define internal i64 @number(ptr %numbers, i32 %n) {
  %at = getelementptr i64, ptr %numbers, i32 %n
  %number = load i64, ptr %at
  ret i64 %number
}

define internal void @describe(ptr %at, ptr %weight_offset, ptr %numbers, i64 %device, ptr %tensor) {
entry:
  %operand = load %operand, ptr %at
  %base_at = extractvalue %operand %operand, 0
  %offset_at = extractvalue %operand %operand, 1
  %weight = extractvalue %operand %operand, 2
  %shape_at = extractvalue %operand %operand, 3
  %rank = extractvalue %operand %operand, 4
  %dtype = extractvalue %operand %operand, 5
  %base = call i64 @number(ptr %numbers, i32 %base_at)
  %offset = call i64 @number(ptr %numbers, i32 %offset_at)
  %is_weight = icmp sge i32 %weight, 0
  br i1 %is_weight, label %look_up, label %fill
look_up:
  %looked_up = call i64 %weight_offset(i32 %weight)
  br label %fill
fill:
  %within = phi i64 [%offset, %entry], [%looked_up, %look_up]
  %data = add i64 %base, %within
  %shape = getelementptr i64, ptr %numbers, i32 %shape_at
  %t0 = insertvalue %tensor zeroinitializer, i64 %data, 0
  %t1 = insertvalue %tensor %t0, i64 %device, 1
  %t2 = insertvalue %tensor %t1, i32 %rank, 2
  %t3 = insertvalue %tensor %t2, i32 %dtype, 3
  %t4 = insertvalue %tensor %t3, ptr %shape, 4
  store %tensor %t4, ptr %tensor
  ret void
}

; Does step `n`, or with a `direction` of 1 undoes it. Returns 1 if there is nothing to do.
define internal i32 @take(ptr %tables, i32 %n, i32 %direction, ptr %numbers, i64 %device) {
entry:
  %program = load %program, ptr %tables
  %steps = extractvalue %program %program, 0
  %all_functions = extractvalue %program %program, 1
  %step_at = getelementptr %step, ptr %steps, i32 %n
  %step = load %step, ptr %step_at
  %value_at = extractvalue %step %step, 0
  %low_at = extractvalue %step %step, 1
  %high_at = extractvalue %step %step, 2
  %value = call i64 @number(ptr %numbers, i32 %value_at)
  %low = call i64 @number(ptr %numbers, i32 %low_at)
  %high = call i64 @number(ptr %numbers, i32 %high_at)
  %pair = getelementptr %functions, ptr %all_functions, i32 %n
  %function_at = getelementptr ptr, ptr %pair, i32 %direction
  %function = load ptr, ptr %function_at
  %is_above = icmp sge i64 %value, %low
  %is_below = icmp sle i64 %value, %high
  %is_inside = and i1 %is_above, %is_below
  %exists = icmp ne ptr %function, null
  %runs = and i1 %is_inside, %exists
  br i1 %runs, label %prepare, label %skip
skip:
  ret i32 1
prepare:
  %operands = extractvalue %program %program, 2
  %weight_offset = extractvalue %program %program, 4
  %first = extractvalue %step %step, 4
  %count = extractvalue %step %step, 5
  %own = getelementptr %operand, ptr %operands, i32 %first
  %tensors = alloca %tensor, i32 %count
  %values = alloca %value, i32 %count
  %result = alloca %value
  store %value zeroinitializer, ptr %result
  br label %loop
loop:
  %k = phi i32 [0, %prepare], [%next, %loop]
  %operand = getelementptr %operand, ptr %own, i32 %k
  %tensor = getelementptr %tensor, ptr %tensors, i32 %k
  call void @describe(ptr %operand, ptr %weight_offset, ptr %numbers, i64 %device, ptr %tensor)
  %tagged = insertvalue %value { i64 7, ptr null }, ptr %tensor, 1 ; 7 is a DLTensor*.
  %to = getelementptr %value, ptr %values, i32 %k
  store %value %tagged, ptr %to
  %next = add i32 %k, 1
  %more = icmp slt i32 %next, %count
  br i1 %more, label %loop, label %call
call:
  %status = call i32 %function(ptr null, ptr %values, i32 %count, ptr %result)
  %has_failed = icmp ne i32 %status, 0
  %outcome = sext i1 %has_failed to i32
  ret i32 %outcome
}

; A layer that does not run ends when it starts.
define internal void @tick(ptr %clock, ptr %steps, i32 %n, i1 %has_run) {
  %layer_at = getelementptr %step, ptr %steps, i32 %n, i32 3
  %layer = load i32, ptr %layer_at
  %is_layer = icmp sge i32 %layer, 0
  br i1 %is_layer, label %note, label %ignore
ignore:
  ret void
note:
  %start = getelementptr { i64, i64 }, ptr %clock, i32 %layer
  %end = getelementptr { i64, i64 }, ptr %start, i32 1
  br i1 %has_run, label %read, label %copy
read:
  call i32 @clock_gettime(i32 1, ptr %end)
  ret void
copy:
  %reading = load { i64, i64 }, ptr %start
  store { i64, i64 } %reading, ptr %end
  ret void
}

; A call that fails takes back its changes to the state, and so does one that is timed.
define internal i32 @walk(ptr %tables, ptr %args) {
entry:
  %program = load %program, ptr %tables
  %steps = extractvalue %program %program, 0
  %sources = extractvalue %program %program, 3
  %step_count = extractvalue %program %program, 5
  %number_count = extractvalue %program %program, 6
  %numbers = alloca i64, i32 %number_count
  call void @resolve(ptr %sources, i32 %number_count, ptr %args, ptr %numbers)
  %array_word = call i64 @argument(ptr %args, i64 0)
  %array = inttoptr i64 %array_word to ptr
  %device_at = getelementptr %tensor, ptr %array, i32 0, i32 1
  %device = load i64, ptr %device_at
  %clock_word = call i64 @argument(ptr %args, i64 1)
  %clock = inttoptr i64 %clock_word to ptr
  %is_timed = icmp ne i64 %clock_word, 0
  br i1 %is_timed, label %start_clock, label %loop
start_clock:
  call i32 @clock_gettime(i32 1, ptr %clock)
  br label %loop
loop:
  %n = phi i32 [0, %entry], [0, %start_clock], [%next, %advance]
  %outcome = call i32 @take(ptr %tables, i32 %n, i32 0, ptr %numbers, i64 %device)
  %has_failed = icmp slt i32 %outcome, 0
  br i1 %has_failed, label %undo, label %taken
taken:
  br i1 %is_timed, label %time, label %advance
time:
  %has_run = icmp eq i32 %outcome, 0
  call void @tick(ptr %clock, ptr %steps, i32 %n, i1 %has_run)
  br label %advance
advance:
  %next = add i32 %n, 1
  %more = icmp slt i32 %next, %step_count
  br i1 %more, label %loop, label %finished
finished:
  br i1 %is_timed, label %undo, label %succeed
succeed:
  ret i32 0
undo:
  %left = phi i32 [%n, %loop], [%step_count, %finished], [%earlier, %back]
  %status = phi i32 [-1, %loop], [0, %finished], [%status, %back]
  %any = icmp sgt i32 %left, 0
  br i1 %any, label %back, label %done
back:
  %earlier = sub i32 %left, 1
  call i32 @take(ptr %tables, i32 %earlier, i32 1, ptr %numbers, i64 %device)
  br label %undo
done:
  ret i32 %status
}
