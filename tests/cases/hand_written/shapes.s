	.text
	.macro function name
	.globl \name
	.type \name, @function
\name:
	.endm
	.macro end name
	.size \name, . - \name
	.endm

function t_falls
	add $1, %edi
end t_falls
	.p2align 4
function t_fallen_into
	lea 10(%rdi), %eax
	ret
end t_fallen_into

function t_joins
	lea 100(%rdi), %eax
	jmp .Lshared
end t_joins
function untraced
	mov %edi, %eax
.Lshared:
	add %eax, %eax
	ret
end untraced

# The table's bytes decode as returns.
function t_looks_up
	lea .Ltable(%rip), %rax
	mov %edi, %edi
	movzbl (%rax,%rdi), %eax
	ret
.Ltable:
	.byte 0x90, 0x90, 0x90, 0x90, 0x90, 0xc3, 0x90, 0x90, 0x90, 0x90, 0x90, 0xc3
end t_looks_up

function t_sets_carry
	cmp $5, %edi
	ret
end t_sets_carry
function reads_carry
	call t_sets_carry
	sbb %eax, %eax
	ret
end reads_carry

function t_system_call
	mov $39, %eax
	syscall
	ret
end t_system_call
	.p2align 4

	.section .note.GNU-stack, "", @progbits
