; The steps that write rows of a state in place, and take them back. This follows `walk.ll`.
;
; Their operands are the state, uint8[outer, length, row]; the rows and room for the old ones, each
; uint8[outer, count, row]; and int64[count] with their places. Without that, the places are 0, 1...

@bad_index = private constant [11 x i8] c"IndexError\00"
@outside = private constant [49 x i8] c"An index is out of range for the rows of a state\00"

define internal ptr @data(ptr %args, i64 %n) {
  %word = call i64 @argument(ptr %args, i64 %n)
  %tensor = inttoptr i64 %word to ptr
  %data = load ptr, ptr %tensor
  ret ptr %data
}

define internal i64 @extent(ptr %args, i64 %n, i32 %dimension) {
  %word = call i64 @argument(ptr %args, i64 %n)
  %tensor = inttoptr i64 %word to ptr
  %shape_at = getelementptr %tensor, ptr %tensor, i32 0, i32 4
  %shape = load ptr, ptr %shape_at
  %extent = call i64 @number(ptr %shape, i32 %dimension)
  ret i64 %extent
}

; Where the k-th row goes. A negative index counts from the end.
define internal i64 @place(ptr %args, i32 %count, i64 %k) {
  %has_index = icmp eq i32 %count, 4
  br i1 %has_index, label %look_up, label %in_turn
in_turn:
  ret i64 %k
look_up:
  %index = call ptr @data(ptr %args, i64 3)
  %at = getelementptr i64, ptr %index, i64 %k
  %given = load i64, ptr %at
  %length = call i64 @extent(ptr %args, i64 0, i32 1)
  %from_end = add i64 %given, %length
  %is_negative = icmp slt i64 %given, 0
  %place = select i1 %is_negative, i64 %from_end, i64 %given
  ret i64 %place
}

; Copies every row from the operand `n` into the state, or if it `saves` the other way.
define internal void @move(ptr %args, i32 %count, i64 %n, i1 %saves) {
entry:
  %state = call ptr @data(ptr %args, i64 0)
  %others = call ptr @data(ptr %args, i64 %n)
  %outer = call i64 @extent(ptr %args, i64 0, i32 0)
  %length = call i64 @extent(ptr %args, i64 0, i32 1)
  %bytes = call i64 @extent(ptr %args, i64 0, i32 2)
  %rows = call i64 @extent(ptr %args, i64 1, i32 1)
  br label %row
row:
  %k = phi i64 [0, %entry], [%next_k, %row_done]
  %place = call i64 @place(ptr %args, i32 %count, i64 %k)
  br label %part
part:
  %o = phi i64 [0, %row], [%next_o, %part]
  %state_start = mul i64 %o, %length
  %state_row = add i64 %state_start, %place
  %state_offset = mul i64 %state_row, %bytes
  %inside = getelementptr i8, ptr %state, i64 %state_offset
  %other_start = mul i64 %o, %rows
  %other_row = add i64 %other_start, %k
  %other_offset = mul i64 %other_row, %bytes
  %other = getelementptr i8, ptr %others, i64 %other_offset
  %to = select i1 %saves, ptr %other, ptr %inside
  %from = select i1 %saves, ptr %inside, ptr %other
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  %next_o = add i64 %o, 1
  %more_parts = icmp slt i64 %next_o, %outer
  br i1 %more_parts, label %part, label %row_done
row_done:
  %next_k = add i64 %k, 1
  %more_rows = icmp slt i64 %next_k, %rows
  br i1 %more_rows, label %row, label %done
done:
  ret void
}

; All places are tested, and all old rows saved, before any is written.
define internal i32 @put_rows(ptr %self, ptr %args, i32 %count, ptr %result) {
entry:
  %length = call i64 @extent(ptr %args, i64 0, i32 1)
  %rows = call i64 @extent(ptr %args, i64 1, i32 1)
  br label %test
test:
  %k = phi i64 [0, %entry], [%next, %tested]
  %place = call i64 @place(ptr %args, i32 %count, i64 %k)
  %is_inside = icmp ult i64 %place, %length
  br i1 %is_inside, label %tested, label %refuse
refuse:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @bad_index, ptr @outside)
  ret i32 -1
tested:
  %next = add i64 %k, 1
  %more = icmp slt i64 %next, %rows
  br i1 %more, label %test, label %write
write:
  call void @move(ptr %args, i32 %count, i64 2, i1 true)
  call void @move(ptr %args, i32 %count, i64 1, i1 false)
  ret i32 0
}

define internal i32 @restore_rows(ptr %self, ptr %args, i32 %count, ptr %result) {
  call void @move(ptr %args, i32 %count, i64 2, i1 false)
  ret i32 0
}

; Its operands are a source and a target, each uint8[bytes].
define internal i32 @copy(ptr %self, ptr %args, i32 %count, ptr %result) {
  %from = call ptr @data(ptr %args, i64 0)
  %to = call ptr @data(ptr %args, i64 1)
  %bytes = call i64 @extent(ptr %args, i64 0, i32 0)
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  ret i32 0
}
