    ; BODY
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .7
    ; claim the block, and save more registers there
    mov eax, 1
    xchg gs:[0x38], rax                          ; claimed
    test rax, rax
    jne .6
    mov gs:[0x910], rcx                          ; saved
    mov gs:[0x920], rsi                          ; saved
    mov gs:[0x930], rbp                          ; saved
    mov gs:[0x940], r8                           ; saved
    mov gs:[0x948], r9                           ; saved
    mov gs:[0x950], r10                          ; saved
    mov gs:[0x958], r11                          ; saved
    ; is there room?
    mov rdi, gs:[0x10]                           ; cursor
    cmp rdi, gs:[0x20]                           ; limit
    jae .5
.0:
    ; rdi becomes the record's offset in the ring
    and edi, 0x1ffff8
    prefetchw gs:[rdi+0x10400]                   ; ring
    ; the time
    rdtsc
    mov gs:[rdi+0x10008], eax                    ; ring
    mov gs:[rdi+0x1000c], edx                    ; ring
    call set_epoch
    ; the site and the stack pointer
    mov eax, [rsp+0x20]
    mov gs:[rdi+0x10000], eax                    ; ring
    lea rax, [rsp+0x28]
    mov gs:[rdi+0x10010], rax                    ; ring
    mov r9d, edi
    ; a read: the thread's name
    call refresh_comm
    mov rax, gs:[0x68]                           ; comm
    mov gs:[rdi+0x10018], rax                    ; ring
    mov rax, gs:[0x70]                           ; comm
    mov gs:[rdi+0x10020], rax                    ; ring
    ; a read: a vector or x87 register
    fxsave64 gs:[0x2300]                         ; scratch
    mov rax, gs:[0x2320]                         ; scratch
    mov gs:[rdi+0x10028], rax                    ; ring
    mov rax, gs:[0x2328]                         ; scratch
    mov gs:[rdi+0x10030], rax                    ; ring
    ; a read: the stack, to be unwound later
    mov rax, 0x555500001234
    mov gs:[rdi+0x10048], rax                    ; ring
    mov rax, gs:[0x930]                          ; saved
    mov gs:[rdi+0x10050], rax                    ; ring
    lea rsi, [rsp+0x28]
    mov gs:[rdi+0x10038], rsi                    ; ring
    mov ecx, 0x3ff0
    lea r10, [rdi+0x10058]
    mov r8, 0
    call copy
    add eax, 0x10
    mov edx, 4
    mov gs:[rdi+0x10040], eax                    ; ring
    mov gs:[rdi+0x10044], edx                    ; ring
    add eax, 7
    and eax, 0xfffffff8
    add edi, eax
    ; time the reads of some records: ecx is how many this one stands for
    mov ecx, 1
    cmp qword ptr gs:[0xf550], 0x100             ; readable
    jb .1
    test byte ptr gs:[r9+0x10009], 0x3f          ; ring
    jne .2
    mov ecx, 0x40
.1:
    lfence
    rdtsc
    sub eax, gs:[r9+0x10008]                     ; ring
    cmp eax, 0x20000
    jae .2
    imul rax, rcx
    add gs:[0xf558], rax                         ; readable
    add gs:[0xf550], rcx                         ; readable
.2:
    ; the record's length, which has varied
    sub edi, r9d
    add edi, 0x48
    mov eax, edi
    shr eax, 3
    mov gs:[r9+0x10004], eax                     ; ring
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
.3:
    ; restore those registers, and release the block
    mov rcx, gs:[0x910]                          ; saved
    mov rsi, gs:[0x920]                          ; saved
    mov rbp, gs:[0x930]                          ; saved
    mov r8, gs:[0x940]                           ; saved
    mov r9, gs:[0x948]                           ; saved
    mov r10, gs:[0x950]                          ; saved
    mov r11, gs:[0x958]                          ; saved
    mov qword ptr gs:[0x38], 0                   ; claimed
.4:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    ret 8
.5:
    ; rare: the limit has been reached
    call make_room
    mov rdi, gs:[0x10]                           ; cursor
    je .0
    jmp .3
.6:
    ; rare: another stub has the block
    lock inc qword ptr gs:[0x40]                 ; lost
    jmp .4
.7:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .4
