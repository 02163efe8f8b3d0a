/* libbpf's headers, and the kernel's types as far as these programs read them. */
#pragma once

#include <stdbool.h>

#include <asm/ptrace.h>
#include <linux/bpf.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

/* Named as in Rust, since abi.h is generated from Rust's declarations. */
typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;
typedef __s32 i32;
typedef __s64 i64;

#include "abi.h"

#define INLINE static __always_inline
/* Verified once for each program, however many paths lead to it. It must test pointers for NULL.
 * Being weak keeps callers from relying on what the compiler, unlike the verifier, knows of it. */
#define GLOBAL __noinline __weak
/* Its address is null if the running kernel lacks it. */
#define OPTIONAL_SYMBOL __ksym __weak

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, kind);                           \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
		__uint(key_size, sizeof(key_type));           \
		__uint(value_size, sizeof(value_type));       \
	} name SEC(".maps")

const volatile struct config config SEC(".rodata.config") = {};

/* Linux 7.0 gave the session functions a parameter. libbpf ignores the suffix of a name, and
 * binds whichever prototype matches. */
extern bool bpf_session_is_return(void) OPTIONAL_SYMBOL;
extern bool bpf_session_is_return___with_context(void *context) OPTIONAL_SYMBOL;
extern u64 *bpf_session_cookie(void) OPTIONAL_SYMBOL;
extern u64 *bpf_session_cookie___with_context(void *context) OPTIONAL_SYMBOL;

/* Not zero while a program runs for a kprobe or a tracepoint on this CPU. */
extern const int bpf_prog_active OPTIONAL_SYMBOL;

#define MAX_PID_NAMESPACE_LEVEL 32

/* libbpf finds the offsets of these members in the running kernel's BTF. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct {
	int counter;
} atomic_t;

struct ns_common {
	u32 inum;
};

struct pid_namespace {
	struct ns_common ns;
};

struct upid {
	int nr;
	struct pid_namespace *ns;
};

struct pid {
	u32 level;
	struct upid numbers[1];
};

struct file {
	void *private_data;
};

struct fdtable {
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

typedef struct {
	u32 val;
} kuid_t;

struct cred {
	kuid_t uid;
};

struct task_struct {
	const struct cred *cred;
	void *stack;
	struct files_struct *files;
	struct fs_struct *fs;
	struct mm_struct *mm;
	int pid, tgid;
	struct task_struct *group_leader;
	struct pid *thread_pid;
	char comm[16];
	atomic_t trace_overrun;
};

#pragma clang attribute pop

INLINE struct task_struct *current_task(void)
{
	return bpf_get_current_task_btf();
}

/* The registers with which a task entered the kernel. They lie at the top of its kernel stack. */
INLINE const struct pt_regs *user_registers(struct task_struct *task)
{
	return (const struct pt_regs *)bpf_task_pt_regs(task);
}

#define OFFSET(type, member) bpf_core_field_offset(struct type, member)

/* Zero if it cannot be read. */
INLINE u64 word_at(u64 address)
{
	u64 word;
	bpf_probe_read_kernel(&word, sizeof(word), (void *)address);
	return word;
}

/*
 * Every program starts with this, which keeps its variables on the kernel's stack.
 *
 * From Linux 6.13, a function with 64 bytes of variables gets a private stack, one for each CPU.
 * A uprobe's program can sleep or be preempted, and the next thread on that CPU then overwrites
 * its variables, pointers included, which crashes the kernel. The other programs need the address
 * of a variable to tell whose stack they run on. A program that contains a tail call gets no
 * private stack. The verifier notes this one, and then removes it as unreachable.
 */
INLINE void stay_on_kernel_stack(void *context)
{
	if (config.never)
		bpf_tail_call(context, NULL, 0);
}

/* An address in the stack of the code that the program runs for, below all of that code's frames. */
#define OWN_STACK_POINTER(name) volatile u64 name = (u64)&name

/* What the kernel adds to the address of a per-CPU variable to reach this CPU's copy. */
INLINE bool find_cpu_offset(u64 *offset)
{
	if (!&bpf_prog_active)
		return false;
	*offset = (u64)bpf_this_cpu_ptr(&bpf_prog_active) - (u64)&bpf_prog_active;
	return true;
}

#if defined(__TARGET_ARCH_x86)
#include "arch_x86_64.h"
#elif defined(__TARGET_ARCH_arm64)
#include "arch_arm64.h"
#else
#error "the BPF programs have no header for this processor"
#endif
