; A pool of worker threads, which never touch Python.
;
; A job is a function `void f(ptr arguments, i64 part, i64 parts)`. The caller runs part 0, and then
; it and the workers claim the other parts. So a job finishes even if no worker is awake, and no
; part may wait for another. All zeros, then `initialise`, is an idle pool with no workers.

@state = global [1024 x i8] zeroinitializer, align 128

; Fields that different threads write lie on different cache lines.
@unclaimed = internal alias i64, ptr @state
@function = internal alias ptr, getelementptr (i8, ptr @state, i64 8)
@arguments = internal alias ptr, getelementptr (i8, ptr @state, i64 16)
@parts = internal alias i64, getelementptr (i8, ptr @state, i64 24)
@unfinished = internal alias i64, getelementptr (i8, ptr @state, i64 128)
@busy = internal alias i64, getelementptr (i8, ptr @state, i64 256)
@workers = internal alias i64, getelementptr (i8, ptr @state, i64 264)
@sleepers = internal alias i64, getelementptr (i8, ptr @state, i64 272)
@mutex = internal alias i8, getelementptr (i8, ptr @state, i64 512)
@wake = internal alias i8, getelementptr (i8, ptr @state, i64 768)

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

; Also for a forked child, which has none of its parent's workers.
define void @initialise() nounwind {
  store [64 x i64] zeroinitializer, ptr @state
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  ret void
}

; One turn of a busy wait. Now and then it offers the core, in case the awaited thread needs it.
define internal void @wait(i64 %turn) nounwind {
  %phase = and i64 %turn, 127
  %offer = icmp eq i64 %phase, 127
  br i1 %offer, label %yield, label %spin
yield:
  call i32 @sched_yield()
  ret void
spin:
  call void @pause()
  ret void
}

; Run one unclaimed part, and say whether there was any to try for.
define internal i1 @help() nounwind {
  %left = load atomic i64, ptr @unclaimed seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %idle, label %claim
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr @unclaimed, i64 %left, i64 %fewer seq_cst seq_cst
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %run, label %tried
run:
  ; Read only now: the job cannot change while a claimed part is unfinished.
  %function = load ptr, ptr @function
  %arguments = load ptr, ptr @arguments
  %parts = load i64, ptr @parts
  %part = sub i64 %parts, %left
  call void %function(ptr %arguments, i64 %part, i64 %parts)
  atomicrmw sub ptr @unfinished, i64 1 seq_cst
  br label %tried
tried:
  ret i1 true
idle:
  ret i1 false
}

; Spins for about a millisecond, which spans the Python between two steps even on cold caches.
define internal ptr @work(ptr %unused) nounwind {
entry:
  br label %look
look:
  %turn = phi i64 [0, %entry], [0, %look], [%next, %idle], [0, %awake]
  %helped = call i1 @help()
  br i1 %helped, label %look, label %idle
idle:
  call void @wait(i64 %turn)
  %next = add i64 %turn, 1
  %patient = icmp slt i64 %next, 32768
  br i1 %patient, label %look, label %tired
tired:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %left = load atomic i64, ptr @unclaimed seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @mutex)
  br label %awake
awake:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %look
}

; Start workers until there are enough, or the system refuses.
define internal void @hire(i64 %wanted) nounwind {
entry:
  %handle = alloca i64
  br label %count
count:
  %workers = load i64, ptr @workers
  %short = icmp slt i64 %workers, %wanted
  br i1 %short, label %start, label %done
start:
  %status = call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr null)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %hired, label %done
hired:
  %more = add i64 %workers, 1
  store i64 %more, ptr @workers
  br label %count
done:
  ret void
}

define void @parallel(ptr %function, ptr %arguments, i64 %parts) nounwind {
entry:
  %others = sub i64 %parts, 1
  %several = icmp sgt i64 %others, 0
  br i1 %several, label %reserve, label %alone
reserve:
  %swap = cmpxchg ptr @busy, i64 0, i64 1 seq_cst seq_cst
  %free = extractvalue {i64, i1} %swap, 1
  br i1 %free, label %post, label %alone
alone:
  ; The same parts, one after another, give the same bits.
  %part = phi i64 [0, %entry], [0, %reserve], [%following, %alone]
  call void %function(ptr %arguments, i64 %part, i64 %parts)
  %following = add i64 %part, 1
  %more = icmp slt i64 %following, %parts
  br i1 %more, label %alone, label %done
post:
  call void @hire(i64 %others)
  store ptr %function, ptr @function
  store ptr %arguments, ptr @arguments
  store i64 %parts, ptr @parts
  store atomic i64 %others, ptr @unfinished monotonic, align 8
  store atomic i64 %others, ptr @unclaimed seq_cst, align 8
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %first, label %rouse
rouse:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wake)
  br label %first
first:
  call void %function(ptr %arguments, i64 0, i64 %parts)
  br label %rest
rest:
  %helped = call i1 @help()
  br i1 %helped, label %rest, label %join
join:
  %turn = phi i64 [0, %rest], [%next, %idle]
  %unfinished = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %release, label %idle
idle:
  call void @wait(i64 %turn)
  %next = add i64 %turn, 1
  br label %join
release:
  store atomic i64 0, ptr @busy release, align 8
  br label %done
done:
  ret void
}
