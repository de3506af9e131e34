; Checks each argument that must be just like an earlier one, and passes on only its address.
; This follows `walk.ll`. TVM's own checks would take seconds to compile for a decoder's caches.

;             position, that of the earlier one, the alignment, and the words for a mismatch
%twin = type { i32, i32, i64, ptr }
@mismatch = private constant [11 x i8] c"ValueError\00"

; The argument's DLTensor, or null. In TVM's own tensor, it follows a header of 24 bytes.
define internal ptr @as_tensor(ptr %args, i32 %n) {
  %at = getelementptr %value, ptr %args, i32 %n
  %kind = load i32, ptr %at
  %pointer_at = getelementptr %value, ptr %at, i32 0, i32 1
  %pointer = load ptr, ptr %pointer_at
  %inside = getelementptr i8, ptr %pointer, i64 24
  %is_plain = icmp eq i32 %kind, 7
  %is_object = icmp eq i32 %kind, 70
  %unless_plain = select i1 %is_object, ptr %inside, ptr null
  %tensor = select i1 %is_plain, ptr %pointer, ptr %unless_plain
  ret ptr %tensor
}

; The address of a tensor that is contiguous, aligned and like the `model`. For any other it is 0.
define internal i64 @address_if_like(ptr %given_at, ptr %model_at, i64 %alignment) {
entry:
  %lacks_given = icmp eq ptr %given_at, null
  %lacks_model = icmp eq ptr %model_at, null
  %lacks = or i1 %lacks_given, %lacks_model
  br i1 %lacks, label %refuse, label %compare
compare:
  %given = load %tensor, ptr %given_at
  %model = load %tensor, ptr %model_at
  %data = extractvalue %tensor %given, 0
  %device = extractvalue %tensor %given, 1
  %rank = extractvalue %tensor %given, 2
  %dtype = extractvalue %tensor %given, 3
  %shape = extractvalue %tensor %given, 4
  %strides = extractvalue %tensor %given, 5
  %offset = extractvalue %tensor %given, 6
  %model_device = extractvalue %tensor %model, 1
  %model_rank = extractvalue %tensor %model, 2
  %model_dtype = extractvalue %tensor %model, 3
  %model_shape = extractvalue %tensor %model, 4
  %other_rank = xor i32 %rank, %model_rank
  %other_dtype = xor i32 %dtype, %model_dtype
  %other_type = or i32 %other_rank, %other_dtype
  %fault1 = zext i32 %other_type to i64
  %other_device = xor i64 %device, %model_device
  %fault2 = or i64 %fault1, %other_device
  %misaligned = urem i64 %data, %alignment
  %fault3 = or i64 %fault2, %misaligned
  %fault = or i64 %fault3, %offset
  %is_sound = icmp eq i64 %fault, 0
  br i1 %is_sound, label %loop, label %refuse
loop:
  %left = phi i32 [%rank, %compare], [%n, %advance]
  %compact = phi i64 [1, %compare], [%next_compact, %advance]
  %any = icmp sgt i32 %left, 0
  br i1 %any, label %extent, label %accept
extent:
  %n = sub i32 %left, 1
  %size = call i64 @number(ptr %shape, i32 %n)
  %model_size = call i64 @number(ptr %model_shape, i32 %n)
  %is_equal = icmp eq i64 %size, %model_size
  br i1 %is_equal, label %may_stride, label %refuse
may_stride:
  %has_strides = icmp ne ptr %strides, null
  %is_long = icmp ne i64 %size, 1
  %matters = and i1 %has_strides, %is_long
  br i1 %matters, label %stride, label %advance
stride:
  %step = call i64 @number(ptr %strides, i32 %n)
  %is_compact = icmp eq i64 %step, %compact
  br i1 %is_compact, label %advance, label %refuse
advance:
  %next_compact = mul i64 %compact, %size
  br label %loop
accept:
  ret i64 %data
refuse:
  ret i64 0
}

; Calls `body` with an integer in place of each twin. It leaves a wrong count for that to refuse.
define internal i32 @with_addresses(ptr %body, i32 %wanted, ptr %twins, i32 %twin_count, ptr %self, ptr %args, i32 %count, ptr %result) {
entry:
  %is_whole = icmp eq i32 %count, %wanted
  br i1 %is_whole, label %prepare, label %call
prepare:
  %copy = alloca %value, i32 %count
  %long_count = zext i32 %count to i64
  %bytes = mul i64 %long_count, 16
  call ptr @memcpy(ptr %copy, ptr %args, i64 %bytes)
  br label %loop
loop:
  %n = phi i32 [0, %prepare], [%next, %keep]
  %twin_at = getelementptr %twin, ptr %twins, i32 %n
  %twin = load %twin, ptr %twin_at
  %position = extractvalue %twin %twin, 0
  %earlier = extractvalue %twin %twin, 1
  %alignment = extractvalue %twin %twin, 2
  %given = call ptr @as_tensor(ptr %args, i32 %position)
  %model = call ptr @as_tensor(ptr %args, i32 %earlier)
  %address = call i64 @address_if_like(ptr %given, ptr %model, i64 %alignment)
  %is_like = icmp ne i64 %address, 0
  br i1 %is_like, label %keep, label %refuse
refuse:
  %words = extractvalue %twin %twin, 3
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @mismatch, ptr %words)
  ret i32 -1
keep:
  %to = getelementptr %value, ptr %copy, i32 %position
  %integer = insertvalue { i64, i64 } { i64 1, i64 0 }, i64 %address, 1 ; 1 is an integer.
  store { i64, i64 } %integer, ptr %to
  %next = add i32 %n, 1
  %more = icmp slt i32 %next, %twin_count
  br i1 %more, label %loop, label %call
call:
  %passed = phi ptr [%args, %entry], [%copy, %keep]
  %status = call i32 %body(ptr %self, ptr %passed, i32 %count, ptr %result)
  ret i32 %status
}
