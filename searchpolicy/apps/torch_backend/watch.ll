; Checksums of memory, and the scan for written pages. `watch.py` fills in each dollar sign.

declare i32 @ioctl(i32, i64, ...)
declare ptr @memcpy(ptr, ptr, i64)

%Piece = type { ptr, i64, [2 x i64] }  ; Its address, its length in bytes, and its checksum.
%Job = type { ptr, i64, i64 }          ; Pieces, their count, and the next that is free to take.
%Scan = type [12 x i64]                ; Linux's pm_scan_arg.

; The sum of the words, and that of the products of their halves once a key is mixed in. Each
; position has its own key, so moving a value shows too.
define internal [2 x i64] @checksum(ptr %piece) {
start:
  %tail = alloca <4 x i64>
  store <4 x i64> zeroinitializer, ptr %tail
  %facts = load %Piece, ptr %piece
  %data = extractvalue %Piece %facts, 0
  %bytes = extractvalue %Piece %facts, 1
  %whole = and i64 %bytes, -32
  %left = and i64 %bytes, 31
  %end = getelementptr i8, ptr %data, i64 %whole
  call ptr @memcpy(ptr %tail, ptr %end, i64 %left)
  br label %step
step:
  %at = phi ptr [%data, %start], [%next, %step]
  %key = phi <4 x i64> [$FIRST_KEYS, %start], [%next_key, %step]
  %sum = phi <4 x i64> [zeroinitializer, %start], [%next_sum, %step]
  %mix = phi <4 x i64> [zeroinitializer, %start], [%next_mix, %step]
  %is_last = icmp eq ptr %at, %end
  %source = select i1 %is_last, ptr %tail, ptr %at
  %words = load <4 x i64>, ptr %source, align 1
  %keyed = xor <4 x i64> %words, %key
  %low = and <4 x i64> %keyed, <i64 4294967295, i64 4294967295, i64 4294967295, i64 4294967295>
  %high = lshr <4 x i64> %keyed, <i64 32, i64 32, i64 32, i64 32>
  %product = mul <4 x i64> %low, %high
  %next_sum = add <4 x i64> %sum, %words
  %next_mix = add <4 x i64> %mix, %product
  %next_key = add <4 x i64> %key, $KEY_STEP
  %next = getelementptr i8, ptr %at, i64 32
  br i1 %is_last, label %done, label %step
done:
  %first = call i64 @llvm.vector.reduce.add.v4i64(<4 x i64> %next_sum)
  %second = call i64 @llvm.vector.reduce.add.v4i64(<4 x i64> %next_mix)
  %half = insertvalue [2 x i64] undef, i64 %first, 0
  %both = insertvalue [2 x i64] %half, i64 %second, 1
  ret [2 x i64] %both
}

; Give each piece its checksum. Any number of threads may share one job.
define internal void @sum_pieces(ptr %job) {
  %pieces = load ptr, ptr %job
  %count_at = getelementptr %Job, ptr %job, i32 0, i32 1
  %count = load i64, ptr %count_at
  %next = getelementptr %Job, ptr %job, i32 0, i32 2
  br label %take
take:
  %index = atomicrmw add ptr %next, i64 1 monotonic
  %is_piece = icmp ult i64 %index, %count
  br i1 %is_piece, label %sum, label %done
sum:
  %piece = getelementptr %Piece, ptr %pieces, i64 %index
  %found = call [2 x i64] @checksum(ptr %piece)
  %place = getelementptr %Piece, ptr %piece, i32 0, i32 2
  store [2 x i64] %found, ptr %place
  br label %take
done:
  ret void
}

; Whether no scan finds a written page, and each piece still has its checksum.
define internal i32 @is_untouched(i32 %pagemap, ptr %scans, i64 %scan_count, ptr %pieces, i64 %count) {
start:
  br label %next_scan
next_scan:
  %s = phi i64 [0, %start], [%after_s, %scan]
  %has_scan = icmp ult i64 %s, %scan_count
  br i1 %has_scan, label %scan, label %next_piece
scan:
  %request = getelementptr %Scan, ptr %scans, i64 %s
  %found = call i32 (i32, i64, ...) @ioctl(i32 %pagemap, i64 $PAGEMAP_SCAN, ptr %request)
  %is_clean = icmp eq i32 %found, 0
  %after_s = add i64 %s, 1
  br i1 %is_clean, label %next_scan, label %no
next_piece:
  %p = phi i64 [0, %next_scan], [%after_p, %compare]
  %has_piece = icmp ult i64 %p, %count
  br i1 %has_piece, label %compare, label %yes
compare:
  %piece = getelementptr %Piece, ptr %pieces, i64 %p
  %place = getelementptr %Piece, ptr %piece, i32 0, i32 2
  %before = load i128, ptr %place, align 8
  %now = call [2 x i64] @checksum(ptr %piece)
  %first = extractvalue [2 x i64] %now, 0
  %second = extractvalue [2 x i64] %now, 1
  %half = insertelement <2 x i64> undef, i64 %first, i32 0
  %both = insertelement <2 x i64> %half, i64 %second, i32 1
  %wide = bitcast <2 x i64> %both to i128
  %is_same = icmp eq i128 %wide, %before
  %after_p = add i64 %p, 1
  br i1 %is_same, label %next_piece, label %no
yes:
  ret i32 1
no:
  ret i32 0
}

define i32 @$ADDRESSES($PARAMETERS) {
  %argument = getelementptr i8, ptr %args, i64 8
  %answers = load ptr, ptr %argument
  store [2 x ptr] [ptr @sum_pieces, ptr @is_untouched], ptr %answers
  ret i32 0
}
