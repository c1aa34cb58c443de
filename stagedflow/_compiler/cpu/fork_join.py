"""The runtime of parallel loops inside a tile, as LLVM IR.

XLA's pool may start a task late or never, so no thread waits for another to arrive. The main thread, which runs the
tile, writes each chunk of a loop to a slot. A helper claims the slot with its own index, so that it gets the same data
in each step. The main thread then runs every chunk that is still unclaimed, and waits only for the claimed ones.
"""

from stagedflow._cost.host import Processor

# Processors prefetch pairs of cache lines. The slots are zeros at first, so all are idle.
SLOT_BYTES = 128
_IDLE, _READY, _RUNNING, _EXITED = range(4)
_SLOT = "{i64, ptr, ptr, i64, i64, [88 x i8]}"  # the state, the function, its context, and the range of iterations
# After this many polls, a thread lets the operating system run another, which may be the one that it waits for.
_POLLS_PER_YIELD = 256


def format_runtime(thread_count: int, processor: Processor) -> str:
    """Return the definitions of `@fork_join`, `@run_helper` and `@release_helpers`."""
    pause = "@llvm.x86.sse2.pause()" if processor.triple.startswith("x86_64") else "@llvm.aarch64.hint(i32 1)"
    return f"""
    declare i32 @sched_yield()

    define internal i64 @wait_while(ptr %slot, i64 %first, i64 %second) nounwind {{
    entry:
      br label %poll
    poll:
      %count = phi i64 [1, %entry], [%next, %pause], [1, %yield]
      %state = load atomic i64, ptr %slot acquire, align 8
      %is_first = icmp eq i64 %state, %first
      %is_second = icmp eq i64 %state, %second
      %is_waiting = or i1 %is_first, %is_second
      br i1 %is_waiting, label %pause, label %exit
    pause:
      call void {pause}
      %next = add i64 %count, 1
      %should_yield = icmp eq i64 %count, {_POLLS_PER_YIELD}
      br i1 %should_yield, label %yield, label %poll
    yield:
      call i32 @sched_yield()
      br label %poll
    exit:
      ret i64 %state
    }}

    define internal i1 @try_run_chunk(ptr %slot) nounwind {{
    entry:
      %state = load atomic i64, ptr %slot monotonic, align 8
      %is_ready = icmp eq i64 %state, {_READY}
      br i1 %is_ready, label %claim, label %missed
    claim:
      %exchange = cmpxchg ptr %slot, i64 {_READY}, i64 {_RUNNING} acquire monotonic
      %is_claimed = extractvalue {{i64, i1}} %exchange, 1
      br i1 %is_claimed, label %run, label %missed
    run:
      %task_pointer = getelementptr i8, ptr %slot, i64 8
      %task = load {{ptr, ptr, i64, i64}}, ptr %task_pointer
      %function = extractvalue {{ptr, ptr, i64, i64}} %task, 0
      %context = extractvalue {{ptr, ptr, i64, i64}} %task, 1
      %start = extractvalue {{ptr, ptr, i64, i64}} %task, 2
      %stop = extractvalue {{ptr, ptr, i64, i64}} %task, 3
      call void %function(ptr %context, i64 %start, i64 %stop)
      store atomic i64 {_IDLE}, ptr %slot release, align 8
      ret i1 true
    missed:
      ret i1 false
    }}

    define internal void @fork_join(ptr %slots, ptr %function, ptr %context, i64 %trips, i64 %chunks) nounwind {{
    entry:
      %first_stop = udiv i64 %trips, %chunks
      br label %fork
    fork:
      %i = phi i64 [1, %entry], [%next_i, %fork]
      %start = phi i64 [%first_stop, %entry], [%stop, %fork]
      %next_i = add i64 %i, 1
      %scaled_stop = mul i64 %next_i, %trips
      %stop = udiv i64 %scaled_stop, %chunks
      %task0 = insertvalue {{ptr, ptr, i64, i64}} poison, ptr %function, 0
      %task1 = insertvalue {{ptr, ptr, i64, i64}} %task0, ptr %context, 1
      %task2 = insertvalue {{ptr, ptr, i64, i64}} %task1, i64 %start, 2
      %task = insertvalue {{ptr, ptr, i64, i64}} %task2, i64 %stop, 3
      %slot = getelementptr {_SLOT}, ptr %slots, i64 %i
      %task_pointer = getelementptr i8, ptr %slot, i64 8
      store {{ptr, ptr, i64, i64}} %task, ptr %task_pointer
      store atomic i64 {_READY}, ptr %slot release, align 8
      %has_more = icmp ult i64 %next_i, %chunks
      br i1 %has_more, label %fork, label %run_first
    run_first:
      call void %function(ptr %context, i64 0, i64 %first_stop)
      br label %steal
    steal:
      %j = phi i64 [1, %run_first], [%next_j, %steal]
      %stolen_slot = getelementptr {_SLOT}, ptr %slots, i64 %j
      call i1 @try_run_chunk(ptr %stolen_slot)
      %next_j = add i64 %j, 1
      %has_more_to_steal = icmp ult i64 %next_j, %chunks
      br i1 %has_more_to_steal, label %steal, label %join
    join:
      %k = phi i64 [1, %steal], [%next_k, %join]
      %joined_slot = getelementptr {_SLOT}, ptr %slots, i64 %k
      call i64 @wait_while(ptr %joined_slot, i64 {_RUNNING}, i64 {_RUNNING})
      %next_k = add i64 %k, 1
      %has_more_to_join = icmp ult i64 %next_k, %chunks
      br i1 %has_more_to_join, label %join, label %exit
    exit:
      ret void
    }}

    ; After its own chunk, a helper runs the following ones until it meets one that is claimed.
    define internal void @run_helper(ptr %slots, i64 %index) nounwind {{
    entry:
      %own_slot = getelementptr {_SLOT}, ptr %slots, i64 %index
      br label %wait
    wait:
      %state = call i64 @wait_while(ptr %own_slot, i64 {_IDLE}, i64 {_RUNNING})
      %has_exited = icmp eq i64 %state, {_EXITED}
      br i1 %has_exited, label %exit, label %run
    run:
      %i = phi i64 [%index, %wait], [%next, %run]
      %slot = getelementptr {_SLOT}, ptr %slots, i64 %i
      %has_run = call i1 @try_run_chunk(ptr %slot)
      %next = add i64 %i, 1
      %has_more = icmp ult i64 %next, {thread_count}
      %should_continue = and i1 %has_run, %has_more
      br i1 %should_continue, label %run, label %wait
    exit:
      ret void
    }}

    define internal void @release_helpers(ptr %slots) nounwind {{
    entry:
      br label %release
    release:
      %i = phi i64 [1, %entry], [%next, %release]
      %slot = getelementptr {_SLOT}, ptr %slots, i64 %i
      store atomic i64 {_EXITED}, ptr %slot release, align 8
      %next = add i64 %i, 1
      %has_more = icmp ult i64 %next, {thread_count}
      br i1 %has_more, label %release, label %exit
    exit:
      ret void
    }}"""
