; A NumPy allocator that keeps freed blocks for reuse. `recycling.py` fills in the capitals.
;
; Blocks come in four sizes for each doubling, and each size has a stack of spare ones. The spare
; bytes stay within an allowance, which grows only when a size that was given back to the system is
; asked for again. So a training loop keeps its tape's memory, and a single burst does not.
;
; No thread waits: one that finds the stacks busy deals with the system instead. That also makes a
; fork safe at any moment.

; It lies just before the block's data, which starts on a cache line.
%Header = type {ptr, i64, ptr}  ; what the system gave, the capacity, the next spare block
%Class = type {ptr, i64}  ; the latest spare block, and how many were given back

@classes = internal global [256 x %Class] zeroinitializer
@busy = internal global i64 0
@spare_bytes = internal global i64 0
@allowance = internal global i64 $FIRST_ALLOWANCE
@next_victim = internal global i8 0

; NumPy's `PyDataMem_Handler`: a name in 127 bytes, a version, a context and four functions.
@handler = global {[8 x i8], [119 x i8], i8, ptr, ptr, ptr, ptr, ptr} {
  [8 x i8] c"primgrad", [119 x i8] zeroinitializer, i8 1, ptr null,
  ptr @allocate, ptr @allocate_zeros, ptr @reallocate, ptr @recycle
}
@capsule_name = constant [12 x i8] c"mem_handler\00"

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

define internal ptr @allocate(ptr %context, i64 %size) nounwind {
  %data = call ptr @provide(i64 %size, i1 false)
  ret ptr %data
}

define internal ptr @allocate_zeros(ptr %context, i64 %count, i64 %each) nounwind {
  %size = mul i64 %count, %each
  %data = call ptr @provide(i64 %size, i1 true)
  ret ptr %data
}

define internal ptr @reallocate(ptr %context, ptr %old, i64 %size) nounwind {
  %new = call ptr @provide(i64 %size, i1 false)
  %no_old = icmp eq ptr %old, null
  %no_new = icmp eq ptr %new, null
  %no_move = or i1 %no_old, %no_new
  br i1 %no_move, label %done, label %move
move:
  %capacity_field = getelementptr %Header, ptr %old, i64 -1, i32 1
  %capacity = load i64, ptr %capacity_field
  %moved = call i64 @llvm.umin.i64(i64 %capacity, i64 %size)
  call ptr @memcpy(ptr %new, ptr %old, i64 %moved)
  call void @recycle(ptr null, ptr %old, i64 0)
  br label %done
done:
  ret ptr %new
}

; Put a block on its stack. NumPy only guesses `size`, so the header says what it is.
define internal void @recycle(ptr %context, ptr %data, i64 %size) nounwind {
  %none = icmp eq ptr %data, null
  br i1 %none, label %done, label %measure
measure:
  %capacity_field = getelementptr %Header, ptr %data, i64 -1, i32 1
  %capacity = load i64, ptr %capacity_field
  %too_large = icmp ugt i64 %capacity, $LARGEST_KEPT
  br i1 %too_large, label %release, label %lock
lock:
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %locked = icmp eq i64 %was_busy, 0
  br i1 %locked, label %push, label %release
push:
  %found = call {ptr, i64} @size_class(i64 %capacity)
  %class = extractvalue {ptr, i64} %found, 0
  %next = load ptr, ptr %class
  %next_field = getelementptr %Header, ptr %data, i64 -1, i32 2
  store ptr %next, ptr %next_field
  store ptr %data, ptr %class
  %spare = load i64, ptr @spare_bytes
  %length = add i64 %capacity, 128
  %more = add i64 %spare, %length
  store i64 %more, ptr @spare_bytes
  call void @trim()
  store atomic i64 0, ptr @busy release, align 8
  ret void
release:
  call void @give_back(ptr %data)
  br label %done
done:
  ret void
}

; Return a spare block if there is one, or else a new one. Null means that memory has run out.
define internal ptr @provide(i64 %size, i1 %zeroed) nounwind {
  %too_large = icmp ugt i64 %size, $LARGEST_KEPT
  br i1 %too_large, label %exact, label %lock
exact:
  %unrounded = call ptr @obtain(i64 %size)
  ret ptr %unrounded
lock:
  %found = call {ptr, i64} @size_class(i64 %size)
  %class = extractvalue {ptr, i64} %found, 0
  %capacity = extractvalue {ptr, i64} %found, 1
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %locked = icmp eq i64 %was_busy, 0
  br i1 %locked, label %look, label %new
look:
  %spare = call ptr @pop(ptr %class)
  %missed = icmp eq ptr %spare, null
  br i1 %missed, label %miss, label %hit
hit:
  store atomic i64 0, ptr @busy release, align 8
  br i1 %zeroed, label %clear, label %reuse
clear:
  call ptr @memset(ptr %spare, i32 0, i64 %size)
  br label %reuse
reuse:
  ret ptr %spare
miss:
  call void @learn(ptr %class, i64 %capacity)
  store atomic i64 0, ptr @busy release, align 8
  br label %new
new:
  %fresh = call ptr @obtain(i64 %capacity)
  ret ptr %fresh
}

; Return the class that serves `size` bytes, and its capacity: 5, 6, 7 or 8 times a power of two.
define internal {ptr, i64} @size_class(i64 %size) nounwind {
  %least = call i64 @llvm.umax.i64(i64 %size, i64 64)
  %last = sub i64 %least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 61, %zeros
  %leading = lshr i64 %last, %shift
  %first = mul i64 %shift, 4
  %index = add i64 %first, %leading
  %class = getelementptr %Class, ptr @classes, i64 %index
  %units = add i64 %leading, 1
  %capacity = shl i64 %units, %shift
  %half = insertvalue {ptr, i64} undef, ptr %class, 0
  %both = insertvalue {ptr, i64} %half, i64 %capacity, 1
  ret {ptr, i64} %both
}

; Take the block freed last, which is the likeliest to be in cache, or return null.
define internal ptr @pop(ptr %class) nounwind {
  %data = load ptr, ptr %class
  %none = icmp eq ptr %data, null
  br i1 %none, label %done, label %unlink
unlink:
  %next_field = getelementptr %Header, ptr %data, i64 -1, i32 2
  %next = load ptr, ptr %next_field
  store ptr %next, ptr %class
  %capacity_field = getelementptr %Header, ptr %data, i64 -1, i32 1
  %capacity = load i64, ptr %capacity_field
  %spare = load i64, ptr @spare_bytes
  %length = add i64 %capacity, 128
  %less = sub i64 %spare, %length
  store i64 %less, ptr @spare_bytes
  br label %done
done:
  ret ptr %data
}

; Give blocks back until the rest fit the allowance: one of each class in turn, so that sizes which
; are no longer used drain away.
define internal void @trim() nounwind {
  br label %check
check:
  %spare = load i64, ptr @spare_bytes
  %allowance = load i64, ptr @allowance
  %fits = icmp ule i64 %spare, %allowance
  br i1 %fits, label %done, label %choose
choose:
  %victim = load i8, ptr @next_victim
  %after = add i8 %victim, 1
  store i8 %after, ptr @next_victim
  %index = zext i8 %victim to i64
  %class = getelementptr %Class, ptr @classes, i64 %index
  %data = call ptr @pop(ptr %class)
  %none = icmp eq ptr %data, null
  br i1 %none, label %choose, label %evict
evict:
  call void @give_back(ptr %data)
  %count_field = getelementptr %Class, ptr %class, i64 0, i32 1
  %count = load i64, ptr %count_field
  %more = add i64 %count, 1
  store i64 %more, ptr %count_field
  br label %check
done:
  ret void
}

; The class has no spare block. If it had one that was given back, allow that much more.
define internal void @learn(ptr %class, i64 %capacity) nounwind {
  %count_field = getelementptr %Class, ptr %class, i64 0, i32 1
  %count = load i64, ptr %count_field
  %none = icmp eq i64 %count, 0
  br i1 %none, label %done, label %grow
grow:
  %fewer = sub i64 %count, 1
  store i64 %fewer, ptr %count_field
  %allowance = load i64, ptr @allowance
  %length = add i64 %capacity, 128
  %wanted = add i64 %allowance, %length
  %granted = call i64 @llvm.umin.i64(i64 %wanted, i64 $LARGEST_ALLOWANCE)
  store i64 %granted, ptr @allowance
  br label %done
done:
  ret void
}

; Get a block of zeros from the system, with 128 bytes more for its header and alignment. From
; 128 KiB on it is mapped, since a spare block in the C heap would hold the host's freed memory there.
define internal ptr @obtain(i64 %capacity) nounwind {
  %length = add i64 %capacity, 128
  %is_mapped = icmp uge i64 %capacity, 131072
  br i1 %is_mapped, label %map, label %heap
heap:
  %allocated = call ptr @calloc(i64 1, i64 %length)
  %no_heap = icmp eq ptr %allocated, null
  br i1 %no_heap, label %failed, label %mark
map:
  %mapped = call ptr @mmap(ptr null, i64 %length, i32 $READ_WRITE, i32 $PRIVATE_ANONYMOUS, i32 -1, i64 0)
  %no_map = icmp eq ptr %mapped, inttoptr (i64 -1 to ptr)
  br i1 %no_map, label %failed, label %measure
measure:
  %is_huge = icmp uge i64 %capacity, 4194304
  br i1 %is_huge, label %advise, label %mark
advise:
  call i32 @madvise(ptr %mapped, i64 %length, i32 $HUGE_ADVICE)
  br label %mark
mark:
  %start = phi ptr [%allocated, %heap], [%mapped, %measure], [%mapped, %advise]
  %after_header = getelementptr %Header, ptr %start, i64 1
  %data = call ptr @round_up(ptr %after_header, i64 64)
  %start_field = getelementptr %Header, ptr %data, i64 -1, i32 0
  store ptr %start, ptr %start_field
  %capacity_field = getelementptr %Header, ptr %data, i64 -1, i32 1
  store i64 %capacity, ptr %capacity_field
  ret ptr %data
failed:
  ret ptr null
}

define internal void @give_back(ptr %data) nounwind {
  %start_field = getelementptr %Header, ptr %data, i64 -1, i32 0
  %start = load ptr, ptr %start_field
  %capacity_field = getelementptr %Header, ptr %data, i64 -1, i32 1
  %capacity = load i64, ptr %capacity_field
  %is_mapped = icmp uge i64 %capacity, 131072
  br i1 %is_mapped, label %unmap, label %heap
unmap:
  %length = add i64 %capacity, 128
  call i32 @munmap(ptr %start, i64 %length)
  ret void
heap:
  ; The heap cannot shrink past the blocks that are kept, so this one's whole pages are dropped.
  %first_page = call ptr @round_up(ptr %data, i64 $PAGE_SIZE)
  %end = getelementptr i8, ptr %data, i64 %capacity
  %from = ptrtoint ptr %first_page to i64
  %to = ptrtoint ptr %end to i64
  %rest = sub i64 %to, %from
  %whole = and i64 %rest, -$PAGE_SIZE
  %has_pages = icmp sgt i64 %whole, 0
  br i1 %has_pages, label %drop, label %release
drop:
  call i32 @madvise(ptr %first_page, i64 %whole, i32 $DONTNEED)
  br label %release
release:
  call void @free(ptr %start)
  ret void
}

define internal ptr @round_up(ptr %pointer, i64 %unit) nounwind {
  %address = ptrtoint ptr %pointer to i64
  %negated = sub i64 0, %address
  %mask = sub i64 %unit, 1
  %gap = and i64 %negated, %mask
  %rounded = getelementptr i8, ptr %pointer, i64 %gap
  ret ptr %rounded
}
