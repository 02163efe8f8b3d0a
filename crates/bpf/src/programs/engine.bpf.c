/* The programs that the kernel calls. The loader picks those that a trace needs. */
#include "runs.h"
#include "skipped.h"

/* The kernel lets only programs under a GPL-compatible licence read its memory. */
const char licence[] SEC("license") = "Dual MIT/GPL";

/* Cookies, by syscall number. */
MAP(syscalls, MAP_ARRAY, u32, u64, MAX_SYSCALLS, 0);

/* Runs the sites of a probe on an instruction. Returns whether any wrote a record. */
INLINE bool fire(struct task_struct *task, struct thread *thread, struct hit *hit,
		 struct pt_regs *from)
{
	struct slot *site = first_site(hit);
	if (!site)
		return false;
	if (site->flags & SITE_PLAIN && !site->next)
		return is_wanted(hit, site) && record_plain(task, thread, hit, site, from);

	struct run *run = begin_run(task, thread, hit, site);
	if (!run)
		return false;
	u64 *to = run->machine.registers;
	to[REG_RAX] = from->ax, to[REG_RCX] = from->cx, to[REG_RDX] = from->dx;
	to[REG_RBX] = from->bx, to[REG_RBP] = from->bp, to[REG_RSI] = from->si;
	to[REG_RDI] = from->di, to[REG_R8] = from->r8, to[REG_R9] = from->r9;
	to[REG_R10] = from->r10, to[REG_R11] = from->r11, to[REG_R12] = from->r12;
	to[REG_R13] = from->r13, to[REG_R14] = from->r14, to[REG_R15] = from->r15;
	to[REG_FLAGS] = from->flags, to[REG_IP] = from->ip;
	run->machine.stack_pointer = hit->stack_pointer;
	run_sites(from, thread, run, hit->source == SOURCE_UPROBE);
	return end_run(run);
}

/* The halves of a function's cookie. Each word also holds the low half of the function's address,
 * which is enough to tell kernel code apart, so that a torn entry is seen. */
struct cached_cookie {
	u64 entry, exit;
};

#define CACHED_COOKIES 4096
MAP(cached_cookies, MAP_ARRAY, u32, struct cached_cookie, CACHED_COOKIES, 0);

/* In a multi link the kernel finds a cookie by binary search, which costs more than the record. */
INLINE u64 entry_cookie(struct pt_regs *registers)
{
	u32 address = registers->ip, index = address / 16 % CACHED_COOKIES;
	struct cached_cookie *cached = map_lookup(&cached_cookies, &index);
	if (!cached)
		return 0;
	u64 entry = cached->entry, exit = cached->exit, tag = (u64)address << 32;
	if (entry >> 32 == address && exit >> 32 == address)
		return (u32)entry | exit << 32;
	u64 cookie = attach_cookie(registers);
	cached->entry = tag | (u32)cookie;
	cached->exit = tag | cookie >> 32;
	return cookie;
}

/* What a session keeps from the entry of a call for its return. */
struct session {
	/* The return's is near enough to give the other half. */
	u32 stack_pointer_low;
	u32 site_and_context;
};

/* Both ends of a call. A non-zero result spares the call its return probe. */
SEC("kprobe.session")
int session(struct pt_regs *registers)
{
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 1;
	bool new_style = bpf_session_cookie___with_context;
	bool returning = new_style ? bpf_session_is_return___with_context(registers) :
				     bpf_session_is_return();
	struct session *kept = (void *)(new_style ? bpf_session_cookie___with_context(registers) :
						    bpf_session_cookie());
	if (!kept)
		return 1;

	struct hit hit = { .stack_pointer = registers->sp, .open = true };
	if (returning) {
		hit.stack_pointer += (i32)(kept->stack_pointer_low - hit.stack_pointer);
		hit.site = kept->site_and_context / CONTEXTS;
		hit.context = kept->site_and_context % CONTEXTS;
	} else {
		hit.context = context_of(thread, hit.stack_pointer, false);
		if (!admit(thread, &hit))
			return 1;
		u64 cookie = entry_cookie(registers);
		hit.site = cookie;
		kept->stack_pointer_low = hit.stack_pointer;
		kept->site_and_context = (cookie >> 32) * CONTEXTS + hit.context;
	}
	return fire(task, thread, &hit, registers) ? 0 : 1;
}

/* An entry, a return or a line. A return's cookie has only its high half. */
INLINE int on_kprobe(struct pt_regs *registers)
{
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 0;
	u64 cookie = attach_cookie(registers);
	/* A return probe runs once the return address has been popped. */
	struct hit hit = { .stack_pointer = registers->sp - (cookie >> 32 ? 8 : 0),
			   .site = cookie | cookie >> 32 };
	hit.context = context_of(thread, hit.stack_pointer, true);
	if (admit(thread, &hit) && fire(task, thread, &hit, registers) && hit.context == CONTEXT_TASK)
		thread->entered = true;
	return 0;
}

SEC("kprobe")
int kprobe_single(struct pt_regs *registers)
{
	if (config.adopt == ADOPT_ALL_OTHERS)
		count_kprobe_run(registers);
	return on_kprobe(registers);
}

SEC("kprobe.multi")
int kprobe_multi(struct pt_regs *registers)
{
	return on_kprobe(registers);
}

/* Sleepable, so that it can read pages that the program has not touched yet. */
SEC("uprobe.s")
int user_probe(struct pt_regs *registers)
{
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 0;
	struct hit hit = {
		.source = SOURCE_UPROBE,
		.stack_pointer = registers->sp,
		.address = registers->ip,
		.site = attach_cookie(registers),
		.open = !config.triggered || thread->user_triggers,
	};
	thread->busy = true;
	fire(task, thread, &hit, registers);
	thread->busy = false;
	return 0;
}

/* A zero result would hide the event from other users of the tracepoint. */
SEC("tracepoint")
int trace_event(void *fields)
{
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 1;
	/* This program runs on the stack of the code that fired it. */
	volatile u64 stack_pointer = (u64)&stack_pointer;
	struct hit hit = { .stack_pointer = stack_pointer, .site = attach_cookie(fields) };
	hit.context = context_of(thread, hit.stack_pointer, false);
	struct slot *site = admit(thread, &hit) ? first_site(&hit) : NULL;
	struct run *run = site ? begin_run(task, thread, &hit, site) : NULL;
	if (run) {
		run->machine.registers[REG_RDI] = (u64)fields;
		run_sites(fields, thread, run, false);
		end_run(run);
	}
	return 1;
}

/* The arguments of the raw tracepoints sys_enter and sys_exit. */
struct syscall_event {
	u64 registers;
	u64 number_or_result;
};

/* Returns whether any site wrote a record, and notes in the thread whether one is to be retried. */
INLINE bool fire_syscall(struct task_struct *task, struct thread *thread, const struct hit *hit,
			 struct syscall_event *event)
{
	struct slot *site = first_site(hit);
	struct run *run = site ? begin_run(task, thread, hit, site) : NULL;
	thread->syscall_retry = 0;
	if (!run)
		return false;
	/* The fourth argument is in r10, but plans name the registers of a function call. */
	u64 *from = thread->syscall_arguments, *to = run->machine.registers;
	to[REG_RDI] = from[0], to[REG_RSI] = from[1], to[REG_RDX] = from[2];
	to[REG_RCX] = from[3], to[REG_R8] = from[4], to[REG_R9] = from[5];
	to[REG_RAX] = event->number_or_result;
	const struct pt_regs *user = user_registers(task);
	to[REG_RBP] = user->bp, to[REG_IP] = user->ip;
	run->machine.stack_pointer = user->sp;
	thread->busy = true;
	run_sites(event, thread, run, false);
	thread->busy = false;
	thread->syscall_retry = run->retry;
	return end_run(run);
}

SEC("raw_tp/sys_enter")
int sys_enter(struct syscall_event *event)
{
	u32 number = event->number_or_result;
	u64 *found = map_lookup(&syscalls, &number);
	struct task_struct *task = current_task();
	if (!found || !*found || task->thread_info.status & TS_COMPAT)
		return 0;
	u64 cookie = *found;
	struct thread *thread = thread_of(task);
	struct hit hit = { .source = SOURCE_SYSCALL, .stack_pointer = SYSCALL_FRAME, .site = cookie };
	if (!thread || !admit(thread, &hit))
		return 0;

	const struct pt_regs *user = user_registers(task);
	u64 *to = thread->syscall_arguments;
	to[0] = user->di, to[1] = user->si, to[2] = user->dx;
	to[3] = user->r10, to[4] = user->r8, to[5] = user->r9;
	if (fire_syscall(task, thread, &hit, event) || thread->syscall_retry)
		thread->syscall_return = cookie >> 32;
	return 0;
}

/* By now the kernel has brought in the pages that the entry could not read. */
SEC("raw_tp/sys_exit")
int sys_exit(struct syscall_event *event)
{
	struct task_struct *task = current_task();
	struct thread *thread = known_thread((u64)task);
	if (!thread || !thread->syscall_return)
		return 0;
	struct hit hit = { .source = SOURCE_SYSCALL, .stack_pointer = SYSCALL_FRAME, .open = true };
	if (thread->syscall_retry) {
		hit.site = thread->syscall_retry;
		hit.amending = true;
		fire_syscall(task, thread, &hit, event);
		hit.amending = false;
	}
	hit.site = thread->syscall_return;
	fire_syscall(task, thread, &hit, event);
	thread->syscall_return = 0;
	return 0;
}

/* Outside sessions a return probe can be missed silently. This is where that shows. */
SEC("raw_tp/sys_exit")
int left_kernel(void *event)
{
	struct thread *thread = known_thread((u64)current_task());
	if (!thread || !thread->entered)
		return 0;
	thread->entered = !notify(MESSAGE_LEFT_KERNEL, thread->tid, thread->position, monotonic_ns());
	if (thread->gates[CONTEXT_TASK].stack_pointer != SYSCALL_FRAME)
		thread->gates[CONTEXT_TASK].stack_pointer = 0;
	return 0;
}

/* The arguments of the scheduler's raw tracepoints. Only a fork has a child. */
struct task_event {
	u64 task, child;
};

SEC("raw_tp/sched_process_fork")
int task_forked(struct task_event *event)
{
	if (config.adopt == ADOPT_ALL_OTHERS || !thread_of(current_task()))
		return 0;
	struct thread *child = add_thread(event->child);
	if (child)
		child->inherited_block = current_task()->thread.gsbase;
	return 0;
}

SEC("raw_tp/sched_process_exec")
int task_execed(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (!thread) {
		if (config.adopt == ADOPT_AT_EXEC && visible_id(true) == config.pid)
			add_thread(task);
		return 0;
	}
	if (thread->introduced)
		notify(MESSAGE_EXECED, thread->tid, monotonic_ns(), visible_id(false));
	thread->introduced = thread->block_open = false;
	thread->inherited_block = thread->position = 0;
	thread->syscall_retry = thread->user_triggers = 0;
	return 0;
}

SEC("raw_tp/sched_process_exit")
int task_exiting(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (thread && thread->introduced && send_news(thread))
		notify(MESSAGE_EXITING, thread->tid, monotonic_ns(), 0);
	return 0;
}

/* An exiting task still closes its files, so it is followed until the kernel frees it. */
SEC("raw_tp/sched_process_free")
int task_freed(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (!thread)
		return 0;
	if (thread->introduced)
		notify(MESSAGE_GONE, thread->tid, 0, 0);
	remove_thread(task);
	return 0;
}
