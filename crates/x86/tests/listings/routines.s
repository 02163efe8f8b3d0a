.0:
    ; DATA the timespec for a sleep
    dq 0, 0x5f5e100
sleep:
    ; ROUTINE sleep
    push rcx
    push rsi
    push r10
    push r11
    mov rax, 0x777700000000
    cmp qword ptr [rax+0x80], 0
    jne .2
    ; futex(the word, FUTEX_WAIT, edx, the timespec)
    add rdi, gs:[0x28]                           ; address
    mov esi, 0
    lea r10, [.0]
    mov eax, 0xca
    mov qword ptr gs:[0x18], 1                   ; in_stub
    syscall
    mov qword ptr gs:[0x18], 0                   ; in_stub
    jmp .4
.2:
    ; in a sandbox, spin for about as long: a pause takes some tens of nanoseconds
    mov ecx, 0x2faf08
.3:
    cmp gs:[rdi], edx
    jne .4
    pause
    dec ecx
    jne .3
.4:
    pop r11
    pop r10
    pop rsi
    pop rcx
    ret
ask_kernel:
    ; ROUTINE ask_kernel
    mov gs:[0xa00], rax                          ; spilled
    mov gs:[0xa08], rcx                          ; spilled
    mov gs:[0xa10], rsi                          ; spilled
    mov gs:[0xa18], rdi                          ; spilled
    mov gs:[0xa20], r8                           ; spilled
    mov gs:[0xa28], r9                           ; spilled
    mov gs:[0xa30], r10                          ; spilled
    ; without the keeper, a page that went just after the test would be fatal
    mov rax, 0x777700000000
    test dword ptr [rax+8], 0x40000000
    jne .7
    ; in a sandbox the load is just tried
    mov rax, 0x777700000000
    cmp qword ptr [rax+0x80], 0
    jne .6
    ; a futex call that moves no waiter, and fails if the page cannot be read
    push r11
    mov rdi, rdx
    shl rdi, 0xc
    mov r8, rdi
    mov esi, 0x84
    xor edx, edx
    xor r9d, r9d
    xor r10d, r10d
    mov eax, 0xca
    mov qword ptr gs:[0x18], 1                   ; in_stub
    syscall
    mov qword ptr gs:[0x18], 0                   ; in_stub
    pop r11
    cmp eax, 0xfffffff5
    je .6
    test eax, eax
    jne .7
.6:
    mov gs:[r11+0x7348], rbp                     ; readable
    xor eax, eax
.7:
    mov rax, gs:[0xa00]                          ; spilled
    mov rcx, gs:[0xa08]                          ; spilled
    mov rsi, gs:[0xa10]                          ; spilled
    mov rdi, gs:[0xa18]                          ; spilled
    mov r8, gs:[0xa20]                           ; spilled
    mov r9, gs:[0xa28]                           ; spilled
    mov r10, gs:[0xa30]                          ; spilled
    ret
readable:
    ; ROUTINE readable
    ; neither the first page nor the kernel's half is readable
    lea r11, [rdx-0x1000]
    shr r11, 0x38
    jne .10
    ; rbp becomes the key: the epoch and the region's unmaps, over the address
    mov r11, rdx
    shr r11, 0x15
    movzx r11d, r11b
    mov rbp, 0x777700000000
    mov rbp, [rbp+r11*8+0xc0]
    add rbp, gs:[0x60]                           ; epoch
    shl rbp, 0x26
    mov r11, rdx
    shr r11, 0x12
    or rbp, r11
    ; r11 becomes the entry's offset, and rdx the page's number
    and r11d, 0x7ff
    shl r11d, 4
    shr rdx, 0xc
    cmp gs:[r11+0x7340], rbp                     ; readable
    je .9
    mov qword ptr gs:[r11+0x7348], 0             ; readable
    mov gs:[r11+0x7340], rbp                     ; readable
.9:
    mov rbp, gs:[r11+0x7348]                     ; readable
    bts rbp, rdx
    jae ask_kernel
    xor ebp, ebp
.10:
    ret
    ; ROUTINE make_room
.11:
    ; rax is the new limit. On x86 every load is an acquire
    mov rdx, gs:[0xc0]                           ; consumed
    lea rax, [rdx+0x1f7000]
    mov rdi, gs:[0x10]                           ; cursor
    cmp rdi, rax
    jb .13
    ; the ring is full: the reader must be able to take all of it
    mov gs:[0x80], rdi                           ; committed
    cmp qword ptr gs:[0x30], 0                   ; drops
    jne .12
    mov rax, 0x777700000000
    test dword ptr [rax+8], 0x40000000
    jne .12
    mov qword ptr gs:[0xc8], 1                   ; waiting
    mov edi, 0xc0
    call sleep
    jmp .11
.12:
    ; count a loss, atomically, as threads without a ring share one block
    lock inc qword ptr gs:[0x40]                 ; lost
    or eax, 1
    jmp .14
.13:
    ; there is room
    mov gs:[0x20], rax                           ; limit
    mov rax, gs:[0x40]                           ; lost
    cmp rax, gs:[0x48]                           ; lost_noted
    je .14
    ; records have been lost since the last one: write a gap record
    mov gs:[0x48], rax                           ; lost_noted
    and edi, 0x1ffff8
    mov gs:[rdi+0x10010], rax                    ; ring
    mov rax, 0x3ffffffff
    mov gs:[rdi+0x10000], rax                    ; ring
    rdtsc
    shl rdx, 0x20
    or rax, rdx
    mov gs:[rdi+0x10008], rax                    ; ring
    mov edi, 0x18
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
    xor eax, eax
.14:
    ret
    ; ROUTINE open_gate
    movzx edx, byte ptr gs:[8]                   ; open
    ; a tail call from a trigger to a trigger opens nothing more
    cmp gs:[rdx*8+0x100], rax                    ; triggers
    je .15
    ; one that does not fit in the table is inside others that keep the gate open
    inc dl
    je .15
    mov gs:[rdx*8+0x100], rax                    ; triggers
    mov gs:[8], dl                               ; open
.15:
    ret
    ; ROUTINE close_gate
    movzx edi, byte ptr gs:[8]                   ; open
    lea edx, [rdi+1]
.16:
    ; search from the latest: with coroutines, another may be the one that ends
    dec edx
    je .17
    cmp gs:[rdx*8+0x100], rax                    ; triggers
    jne .16
    ; the latest takes its place
    mov rax, gs:[rdi*8+0x100]                    ; triggers
    mov gs:[rdx*8+0x100], rax                    ; triggers
    dec byte ptr gs:[8]                          ; open
.17:
    ret
    ; ROUTINE land
.18:
    movzx edx, byte ptr gs:[8]                   ; open
    test edx, edx
    je .19
    ; drop the latest if it is a little below: a longjmp to another stack ends none
    lea rdi, [rax-1]
    sub rdi, gs:[rdx*8+0x100]                    ; triggers
    cmp rdi, 0x800000
    jae .19
    dec byte ptr gs:[8]                          ; open
    jmp .18
.19:
    ret
    ; ROUTINE ask
    ; rcx is the sleeps allowed when dropping: none if the last demand is still open
    mov ecx, 0x14
    mov rax, gs:[0x88]                           ; requested
    cmp rax, gs:[0xd0]                           ; answered
    je .20
    xor ecx, ecx
.20:
    inc qword ptr gs:[0x88]                      ; requested
.21:
    ; wait for the answer
    mov rdx, gs:[0xd0]                           ; answered
    cmp rdx, gs:[0x88]                           ; requested
    je .22
    mov rax, 0x777700000000
    test dword ptr [rax+8], 0x40000000
    jne .22
    sub rcx, gs:[0x30]                           ; drops
    js .22
    mov edi, 0xd0
    call sleep
    jmp .21
.22:
    ret
new_step:
    ; ROUTINE new_step
    mov gs:[0xa38], rcx                          ; spilled
    mov gs:[0xa40], rsi                          ; spilled
    mov gs:[0xa48], rdi                          ; spilled
    mov gs:[0xa50], r10                          ; spilled
    mov gs:[0xa58], r11                          ; spilled
    mov rdx, gs:[0x50]                           ; step
    mov gs:[0x50], rax                           ; step
    xor rdx, rax
    shr rdx, 8
    jne .24
    mov rax, 0x777700000000
    test dword ptr [rax+8], 0x40000000
    jne .24
    mov rax, 0x777700000000
    cmp qword ptr [rax+0x80], 0
    jne .24
    ; rt_sigprocmask(any, NULL, the stack, 8). If it fails, all seem blocked
    push 0xffffffffffffffff
    xor edi, edi
    xor esi, esi
    mov rdx, rsp
    mov r10d, 8
    mov eax, 0xe
    mov qword ptr gs:[0x18], 1                   ; in_stub
    syscall
    mov qword ptr gs:[0x18], 0                   ; in_stub
    pop rax
    test eax, 0x440
    je .25
.24:
    inc qword ptr gs:[0x58]                      ; expiries
.25:
    mov rcx, gs:[0xa38]                          ; spilled
    mov rsi, gs:[0xa40]                          ; spilled
    mov rdi, gs:[0xa48]                          ; spilled
    mov r10, gs:[0xa50]                          ; spilled
    mov r11, gs:[0xa58]                          ; spilled
    ret
    ; ROUTINE set_epoch
    shrd eax, edx, 0x17
    cmp rax, gs:[0x50]                           ; step
    je .26
    call new_step
.26:
    ; the epoch is the sum of all that voids every answer
    mov rdx, 0x777700000000
    mov rax, gs:[0x58]                           ; expiries
    add rax, [rdx+0x40]
    add rax, [rdx+8]
    mov gs:[0x60], rax                           ; epoch
    ret
    ; ROUTINE copy
    mov gs:[0xa60], rdi                          ; spilled
    ; rdi is 0x0101.. for text and else zero, and rax counts the bytes copied
    mov rdi, r8
    shr rdi, 7
    xor eax, eax
.27:
    ; for each page
    cmp rax, rcx
    jae .32
    lea rdx, [rsi+rax]
    call readable
    jne .31
    ; r11 is the count at which this page, or the whole copy, ends
    lea rdx, [rsi+rax]
    or rdx, 0xfffffffffffff000
    mov r11, rax
    sub r11, rdx
    cmp r11, rcx
    cmova r11, rcx
.28:
    ; for each whole word
    lea rdx, [rax+8]
    cmp rdx, r11
    ja .29
    mov rdx, [rsi+rax]
    mov gs:[r10+rax], rdx
    ; (word - 0x0101..) & !word & 0x8080.. is not zero if a byte of the word is
    mov rbp, rdx
    sub rbp, rdi
    not rdx
    and rdx, rbp
    test rdx, r8
    jne .29
    add rax, 8
    jmp .28
.29:
    ; for each byte that is left
    cmp rax, r11
    jae .27
    movzx edx, byte ptr [rsi+rax]
    mov gs:[r10+rax], dl
    cmp edx, 0
    jne .30
    test r8, r8
    jne .33
.30:
    inc rax
    jmp .29
.31:
    ; edx says how the copy ended
    mov edx, 2
    jmp .33
.32:
    mov edx, 1
.33:
    mov rdi, gs:[0xa60]                          ; spilled
    ret
    ; ROUTINE refresh_comm
    mov gs:[0xa68], rcx                          ; spilled
    mov gs:[0xa70], rsi                          ; spilled
    mov gs:[0xa78], rdi                          ; spilled
    mov gs:[0xa80], r11                          ; spilled
    mov rax, 0x777700000000
    test dword ptr [rax+8], 0x40000000
    jne .34
    mov rax, 0x777700000000
    cmp qword ptr [rax+0x80], 0
    jne .34
    ; prctl(PR_GET_NAME) to the stack, as the block's own address could be damaged
    push 0
    push 0
    mov edi, 0x10
    mov rsi, rsp
    mov eax, 0x9d
    mov qword ptr gs:[0x18], 1                   ; in_stub
    syscall
    mov qword ptr gs:[0x18], 0                   ; in_stub
    pop rax
    mov gs:[0x68], rax                           ; comm
    pop rax
    mov gs:[0x70], rax                           ; comm
.34:
    mov rcx, gs:[0xa68]                          ; spilled
    mov rsi, gs:[0xa70]                          ; spilled
    mov rdi, gs:[0xa78]                          ; spilled
    mov r11, gs:[0xa80]                          ; spilled
    ret
