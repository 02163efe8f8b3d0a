/* Which tasks are traced, and what is remembered about each. */
#pragma once

#include "ring.h"

const volatile struct config config SEC(".rodata.config") = {};

enum { CONTEXT_TASK, CONTEXT_SOFTIRQ, CONTEXT_HARDIRQ, CONTEXT_NMI, CONTEXTS };

/* The outermost open call of a kernel trigger. Unlike a depth, it cannot stay stuck after a
 * missed return: any probe further up the stack shows that the call is over. */
struct gate {
	u64 stack_pointer;
	u64 function;
};

struct thread {
	/* As last reported. */
	u64 name[2];
	u64 stack_low, stack_high;
	struct gate gates[CONTEXTS];
	/* Records dropped and not yet reported. */
	u64 lost;
	/* The GS base that the thread was born with, which is its parent's block. */
	u64 inherited_block;
	/* The head of its user ring, as last read. */
	u64 position;
	u64 syscall_arguments[6];
	/* The sites to run when the current syscall returns: its entry again, and its return. */
	u32 syscall_retry, syscall_return;
	u32 tid;
	/* Open calls of triggers that are uprobes. */
	u32 user_triggers;
	/* Idle tasks all have the id 0. This part of a record's context tells them apart. */
	u16 idle_lane;
	/* The fields above that identify the thread are filled in, and the reader knows it. */
	bool introduced;
	/* Whether its block was open, as last read. */
	bool block_open;
	/* A program is running for it, so kernel probes that fire are the tracer's own doing. */
	bool busy;
	/* A kernel function was entered since the last syscall returned. */
	bool entered;
};

/* A thread is found by the address of its task, which unlike its id survives exec. The address
 * chooses a seat, since the kernel reads an array with no call. */
struct seat {
	/* 0 if it is free. */
	u64 task;
	/* How many threads found it taken, and are in `unseated`. */
	u64 turned_away;
	struct thread thread;
};

#define SEAT_BITS 10
MAP(seats, MAP_ARRAY, u32, struct seat, 1 << SEAT_BITS, 0);
MAP(unseated, MAP_HASH, u64, struct thread, 32768, 0);

/* Too large for the stack, and never written. */
static struct thread new_thread;

#define NOT_VISIBLE (-1)

/* The id that the tracer's pid namespace has for the current task, or for its process. */
GLOBAL int visible_id(bool of_process)
{
	struct task_struct *task = current_task();
	if (!config.pid_namespace)
		return of_process ? task->tgid : task->pid;

	struct pid *pid = of_process ? task->group_leader->thread_pid : task->thread_pid;
	u32 levels = pid->level;
	u64 first = (u64)&pid->numbers[0];
	for (u32 level = 1; level <= MAX_PID_NAMESPACE_LEVEL && level <= levels; level++) {
		struct upid *id = (void *)(first + level * sizeof(struct upid));
		struct pid_namespace *namespace;
		u32 inode;
		int number;
		read_kernel(&namespace, sizeof(namespace), (u64)&id->ns);
		read_kernel(&inode, sizeof(inode), (u64)&namespace->ns.inum);
		if (inode == config.pid_namespace)
			return read_kernel(&number, sizeof(number), (u64)&id->nr) ? NOT_VISIBLE : number;
	}
	return NOT_VISIBLE;
}

INLINE struct seat *seat_of(u64 task)
{
	/* The verifier allows no arithmetic on a pointer, but takes a copy of its half for a number. */
	u32 low;
	asm volatile("%0 = %1" : "=w"(low) : "w"((u32)task));
	u32 index = low * 0x9e3779b1 >> (32 - SEAT_BITS);
	return map_lookup(&seats, &index);
}

INLINE struct thread *known_thread(u64 task)
{
	struct seat *seat = seat_of(task);
	if (!seat)
		return NULL;
	if (seat->task == task)
		return &seat->thread;
	return seat->turned_away ? map_lookup(&unseated, &task) : NULL;
}

/* An interrupt may have added the task meanwhile. */
INLINE struct thread *add_thread(u64 task)
{
	struct seat *seat = seat_of(task);
	if (!seat)
		return NULL;
	u64 sitter = __sync_val_compare_and_swap(&seat->task, 0, task);
	if (!sitter || sitter == task)
		return &seat->thread;
	__sync_fetch_and_add(&seat->turned_away, 1);
	if (map_update(&unseated, &task, &new_thread, UPDATE_IF_ABSENT))
		__sync_fetch_and_add(&seat->turned_away, -1);
	struct thread *thread = map_lookup(&unseated, &task);
	if (!thread)
		count_lost(1);
	return thread;
}

INLINE void remove_thread(u64 task)
{
	struct seat *seat = seat_of(task);
	if (seat && seat->task == task) {
		seat->thread = new_thread;
		BARRIER();
		seat->task = 0;
	} else if (seat && !map_delete(&unseated, &task)) {
		__sync_fetch_and_add(&seat->turned_away, -1);
	}
}

/* The state of the current task, or NULL if it is not traced. */
INLINE struct thread *thread_of(struct task_struct *current)
{
	u64 task = (u64)current;
	struct thread *thread = known_thread(task);
	if (thread || config.adopt == ADOPT_AT_EXEC)
		return thread;
	int pid = visible_id(true);
	if (pid == NOT_VISIBLE || (pid == config.pid) != (config.adopt == ADOPT_PROCESS))
		return NULL;
	return add_thread(task);
}

INLINE void lose(struct thread *thread, u64 records)
{
	__sync_fetch_and_add(&thread->lost, records);
	count_lost(records);
}

/* Tells the reader what it must know before the current thread's next record: its name, if that
 * is new, and its losses. Returns false if there was no room. */
GLOBAL int send_news(struct thread *thread)
{
	if (!thread)
		return false;
	struct task_struct *task = current_task();
	const u64 *name = (const u64 *)task->comm;
	if (!thread->introduced || thread->name[0] != name[0] || thread->name[1] != name[1]) {
		int pid = visible_id(true), tid = visible_id(false);
		/* A task that has been reaped still runs for a moment, without an id. */
		if (pid == NOT_VISIBLE || tid == NOT_VISIBLE)
			return thread->introduced;
		u64 *message = reserve(2, ROOM_FOR_ENDS);
		if (!message)
			return false;
		thread->tid = tid;
		thread->idle_lane = tid ? 0 : (current_cpu() + 1) * CONTEXTS;
		message[MESSAGE_WORDS] = thread->name[0] = name[0];
		message[MESSAGE_WORDS + 1] = thread->name[1] = name[1];
		commit(message, MESSAGE_NAMED, 2, thread->tid, pid);
		thread->introduced = true;
	}
	u64 lost = __sync_lock_test_and_set(&thread->lost, 0);
	if (lost && !notify(MESSAGE_LOST, thread->tid, monotonic_ns(), lost))
		__sync_fetch_and_add(&thread->lost, lost);
	return true;
}

INLINE bool has_news(struct thread *thread, struct task_struct *current)
{
	const u64 *name = (const u64 *)current->comm;
	return (thread->name[0] ^ name[0]) | (thread->name[1] ^ name[1]) | thread->lost |
	       !thread->introduced;
}

/* Whether kernel code with this stack pointer works for the task or for an interrupt. */
INLINE u32 context_of(struct thread *thread, u64 stack_pointer, bool may_be_trap)
{
	u32 count = preempt_count();
	/* A kprobe's breakpoint is handled as if it were an NMI. */
	if (may_be_trap && count & NMI_MASK)
		count -= NMI_UNIT + HARDIRQ_UNIT;
	if (count & NMI_MASK)
		return CONTEXT_NMI;
	if (count & HARDIRQ_MASK)
		return CONTEXT_HARDIRQ;
	if (count & SERVING_SOFTIRQ)
		return CONTEXT_SOFTIRQ;

	/* The count misses the first and last steps of an interrupt, but the stack shows them. */
	if (!thread->stack_high) {
		struct task_struct *task = current_task();
		thread->stack_low = (u64)task->stack;
		thread->stack_high = (u64)user_registers(task);
	}
	bool on_task_stack = stack_pointer >= thread->stack_low && stack_pointer <= thread->stack_high;
	return on_task_stack ? CONTEXT_TASK : CONTEXT_HARDIRQ;
}

/* Refreshes what is known from the block of a patched thread. Returns false if the kernel is not
 * working for the program, but for a stub or for the keeper. */
GLOBAL int read_block(struct thread *thread)
{
	struct task_struct *task = current_task();
	u64 address = task->thread.gsbase;
	if (!thread || !address || address == thread->inherited_block || !task->mm)
		return false;
	u64 block[BLOCK_IN_STUB / 8 + 1];
	/* If the page is not in memory, no stub has written to it lately. */
	if (read_user(block, sizeof(block), address))
		return true;
	if (block[BLOCK_MAGIC / 8] != BLOCK_MAGIC_WORD)
		return false;
	thread->position = block[BLOCK_HEAD / 8];
	thread->block_open = block[BLOCK_OPEN / 8];
	return !block[BLOCK_IN_STUB / 8];
}
