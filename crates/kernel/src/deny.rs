//! The functions that the kernel would let a probe into, but that are not safe or not useful there.
//!
//! Names are compared without their leading underscores and clone suffixes. A final `*` takes any
//! ending.

use callscope_model::Reason;

use crate::Error;

/// Never probed.
#[rustfmt::skip]
const UNSAFE: &[(&str, &[&str])] = &[
    ("it runs on the way into and out of every probe", &[
        "migrate_disable", "migrate_enable", "preempt_count_add", "preempt_count_sub",
        "rcu_read_lock*", "rcu_read_unlock*", "rcu_is_watching", "bpf_prog_enter*", "bpf_prog_exit*",
        "bpf_tramp_*", "bpf_dispatcher_*", "bpf_get_smp_processor_id", "bpf_prog_inc_misses_counter",
        "rethook_*", "arch_rethook_*", "objpool_*", "fprobe_*", "kprobe_multi_*", "trace_call_bpf",
        "kprobe_perf_func", "kretprobe_perf_func", "get_kprobe", "do_int3",
    ]),
    ("a probe takes such locks itself, so one inside them could deadlock", &[
        "raw_spin_*", "native_queued_spin_*", "pv_queued_spin_*", "queued_spin_*", "bpf_spin_*",
        "raw_callee_save_*", "kvm_wait", "kvm_kick_cpu",
    ]),
    ("it runs while RCU is not watching the processor", &[
        "arch_cpu_idle", "arch_cpu_idle_dead", "default_idle*", "mwait_idle*", "intel_idle*",
        "acpi_idle_*", "acpi_safe_halt", "acpi_processor_ffh_cstate_enter", "poll_idle",
        "cpu_idle_poll", "amd_e400_idle", "native_safe_halt", "native_halt", "native_play_dead",
        "ct_idle_*", "ct_irq_*", "ct_nmi_*", "ct_kernel_*", "ct_user_*",
    ]),
    ("it is entered and left in different interrupt contexts", &[
        "irq_enter*", "irq_exit*", "irqentry_*", "raw_irqentry_*", "do_softirq", "handle_softirqs",
        "tick_irq_enter", "tick_nohz_irq_exit",
    ]),
    ("it returns in another task", &["switch_to", "switch_to_asm", "switch_to_xtra"]),
    ("it runs while the kernel's text is being patched", &[
        "text_poke*", "do_sync_core", "smp_text_poke*",
    ]),
];

/// Probed only by name. Probes call these themselves, and the kernel counts each such call as a
/// missed event.
#[rustfmt::skip]
const USED_BY_PROBES: &[&str] = &[
    "bpf_map_lookup_elem", "bpf_map_update_elem", "bpf_map_delete_elem",
    "bpf_map_lookup_percpu_elem", "bpf_ktime_get_ns", "bpf_get_current_*", "bpf_get_stack",
    "bpf_get_stack_raw_tp", "bpf_get_stack_tp", "bpf_get_attach_cookie*", "bpf_probe_read*",
    "bpf_copy_from_user", "bpf_this_cpu_ptr", "bpf_per_cpu_ptr", "bpf_task_pt_regs", "bpf_loop",
    "bpf_session_*", "bpf_trace_run*", "bpf_ksym_find", "bpf_obj_free_fields", "bpf_lru_*",
    "bpf_common_lru_pop_free", "bpf_common_lru_push_free", "bpf_mem_cache_alloc",
    "bpf_mem_cache_free", "bpf_obj_cancel_fields",
    "htab_map_lookup_elem", "htab_map_update_elem", "htab_map_delete_elem", "htab_map_hash",
    "htab_lru_map_lookup_elem", "htab_lru_map_update_elem", "htab_lru_map_delete_elem",
    "htab_lru_map_delete_node", "htab_lru_push_free", "htab_percpu_map_lookup_*",
    "htab_percpu_map_update_elem", "htab_map_update_elem_in_place", "htab_lock_bucket",
    "htab_unlock_bucket", "htab_elem_free", "array_map_lookup_elem", "alloc_htab_elem",
    "free_htab_elem", "lookup_nulls_elem_raw", "check_and_free_fields", "pcpu_freelist_push",
    "pcpu_freelist_pop", "unit_alloc", "unit_free",
    "ftrace_*", "arch_ftrace_*", "kprobe_*", "kretprobe_*", "uprobe_*", "trace_*", "tracing_*",
    "traceiter_*", "probestub_*", "bpf_trace_*", "perf_trace_*", "perf_tp_*", "perf_swevent_*", "perf_callchain*",
    "get_perf_callchain", "get_callchain_entry", "put_callchain_entry", "ring_buffer_*",
    "syscall_trace_enter*", "syscall_exit_work", "syscall_exit_to_user_mode_prepare", "bsearch",
    "within_kprobe_blacklist", "aggr_pre_handler", "pre_handler_kretprobe", "lookup_elem_raw",
    "unwind_*", "orc_*", "arch_stack_walk*", "get_stack_info*", "stack_trace_*",
    "deref_stack_reg", "stack_access_ok", "kernel_text_address", "core_kernel_text",
    "is_bpf_text_address", "is_module_text_address", "is_ftrace_trampoline", "module_address",
    "module_text_address", "is_insn_slot_addr",
    "rcu_*", "irq_work_*", "arch_irq_work_raise", "sysvec_irq_work",
    "copy_from_kernel_nofault*", "copy_from_user_nofault", "copy_from_user_nmi",
    "strncpy_from_kernel_nofault", "strncpy_from_user_nofault", "nmi_uaccess_okay",
    "check_object_size", "check_stack_object", "check_heap_object", "virt_addr_valid",
    "is_vmalloc_addr", "fixup_exception", "kernelmode_fixup_or_oops", "search_exception_tables",
    "search_module_extables", "search_bpf_extables", "ex_handler_*", "bad_area_nosemaphore",
    "fault_in_kernel_space", "spurious_kernel_fault*", "do_kern_addr_fault", "is_prefetch",
    "ktime_get_mono_fast_ns", "read_tsc", "read_hpet", "acpi_pm_read", "kvm_clock_*", "pvclock_*",
];

/// How the functions start that the kernel generates for each tracepoint.
#[rustfmt::skip]
const TRACEPOINT_GLUE: &[&str] = &[
    "__traceiter_", "__probestub_", "__bpf_trace_", "perf_trace_", "do_perf_trace_",
    "trace_event_raw_event_", "do_trace_event_raw_event_", "trace_event_get_offsets_",
    "trace_raw_output_",
];

/// Whether a function's name, or a glob, starts as those generated for tracepoints do. Nobody means
/// such functions by a wider glob, and a `tracepoint:` probe shows the same events better.
pub fn is_tracepoint_glue(name: &str) -> bool {
    TRACEPOINT_GLUE.iter().any(|start| name.starts_with(start))
}

/// Why `name` is not to be probed, if it is not. `named` is whether the user asked for it by name.
pub fn objection(name: &str, named: bool) -> Option<Error> {
    let bare = name.trim_start_matches('_').as_bytes();
    let listed = |entries: &[&str]| {
        let mut similar = entries.iter().map(|entry| entry.as_bytes());
        similar.any(|entry| match entry {
            _ if entry.first() != bare.first() => false,
            [prefix @ .., b'*'] => bare.starts_with(prefix),
            _ => bare == entry,
        })
    };
    if let Some((why, _)) = UNSAFE.iter().find(|(_, entries)| listed(entries)) {
        let message = format!("{name} is not safe to probe: {why}");
        return Some(Error::new(
            Reason::UnsafeToProbe,
            message,
            "probe one of its callers instead",
        ));
    }
    (!named && listed(USED_BY_PROBES)).then(|| {
        let message = format!("{name} belongs to the code that probes themselves run on");
        Error::new(Reason::UnsafeToProbe, message, "to probe it anyway, name it without a glob")
    })
}
