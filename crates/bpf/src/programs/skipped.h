/*
 * Counts the probes that the kernel skips. It runs one tracing program at a time on each CPU, so an
 * interrupt that arrives during one passes its probes unseen, and Linux 6.1 does not say so.
 */
#pragma once

#include "records.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head {
	struct list_head *next;
};

struct bpf_perf_link {
	struct file *perf_file;
};

struct trace_event_call {
	int flags;
};

struct perf_event {
	struct trace_event_call *tp_event;
	u64 bpf_cookie;
};

struct trace_probe_event {
	struct trace_event_call call;
	struct list_head probes;
};

struct trace_probe {
	struct list_head list;
};

struct kprobe {
	unsigned long nmissed;
	void *addr;
};

struct kretprobe {
	struct kprobe kp;
};

struct trace_kprobe {
	unsigned long *nhit;
	struct kretprobe rp;
	struct trace_probe tp;
};

#pragma clang attribute pop

/* The kprobe whose handlers are running on this CPU, if any. */
extern const struct kprobe *const current_kprobe OPTIONAL_SYMBOL;

/* How often the program has run for each kprobe, by its cookie. */
MAP(kprobe_runs, BPF_MAP_TYPE_PERCPU_HASH, u64, u64, MAX_SITES, BPF_F_NO_PREALLOC);

INLINE void count_kprobe_run(struct pt_regs *registers)
{
	u64 cookie = bpf_get_attach_cookie(registers);
	u64 *runs = bpf_map_lookup_elem(&kprobe_runs, &cookie);
	if (runs)
		++*runs;
}

/*
 * callscope runs this itself, on its descriptor for the link of one kprobe, and on one CPU's number.
 * The kernel counts a hit during another kprobe as missed. It counts one during a tracepoint's
 * program like any other, and then leaves our program out. Only the growth of the result from the
 * first reading on has a meaning.
 */
SEC("raw_tp")
int kprobe_skips(u64 *argument)
{
	stay_on_kernel_stack(argument);
	u32 descriptor = *argument;
	u32 cpu = *argument >> 32;
	u64 file = word_at((u64)current_task()->files->fdt->fd + descriptor * sizeof(void *));
	u64 link = word_at(file + OFFSET(file, private_data));
	u64 event_file = word_at(link + OFFSET(bpf_perf_link, perf_file));
	u64 event = word_at(event_file + OFFSET(file, private_data));
	u64 owner = word_at(event + OFFSET(perf_event, tp_event)) - OFFSET(trace_probe_event, call);
	u64 probe = word_at(owner + OFFSET(trace_probe_event, probes.next)) -
		    OFFSET(trace_kprobe, tp.list);

	/* A probe without a cookie has no site, and so nothing to lose. */
	u64 cookie = word_at(event + OFFSET(perf_event, bpf_cookie)), none = 0;
	if (!cookie || !&current_kprobe)
		return SKIPS_SETTLED;
	bpf_map_update_elem(&kprobe_runs, &cookie, &none, BPF_NOEXIST);
	volatile u64 *runs = bpf_map_lookup_percpu_elem(&kprobe_runs, &cookie, cpu);
	void *current = bpf_per_cpu_ptr(&current_kprobe, cpu);
	if (!runs || !current)
		return 0;

	u64 cpu_offset = (u64)current - (u64)&current_kprobe;
	u64 hits_at = word_at(probe + OFFSET(trace_kprobe, nhit)) + cpu_offset;
	u64 hits = word_at(hits_at);
	/* A probe that waits for its module has no address. */
	u64 address = word_at(probe + OFFSET(trace_kprobe, rp.kp.addr));
	bool inside = address && address == word_at(word_at((u64)current) + OFFSET(kprobe, addr));
	u64 skips = hits - *runs;
	bool settled = !inside && word_at(hits_at) == hits;
	if (cpu == 0)
		skips += word_at(probe + OFFSET(trace_kprobe, rp.kp.nmissed));
	return skips * SKIPS_UNIT + (settled ? SKIPS_SETTLED : 0);
}

/* Sits beside a tracepoint's probe. The kernel does not hold raw tracepoints to that rule. */
SEC("raw_tp")
int tracepoint_skips(void *arguments)
{
	stay_on_kernel_stack(arguments);
	if (!&bpf_prog_active || !*(int *)bpf_this_cpu_ptr(&bpf_prog_active))
		return 0;
	struct thread *thread = thread_of(current_task());
	if (!thread)
		return 0;
	OWN_STACK_POINTER(stack_pointer);
	struct hit hit = new_hit(thread, SOURCE_KERNEL, stack_pointer, 0);
	hit.context = context_of(thread, hit.stack_pointer, false);
	/* Outside an interrupt, it was the running program that fired it. */
	if (hit.context != CONTEXT_TASK && admit(thread, &hit) && hit.open && !hit.returns_only)
		lose(thread, 1);
	return 0;
}
