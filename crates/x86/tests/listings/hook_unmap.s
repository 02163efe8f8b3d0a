    ; BODY
    push rax
    lahf
    seto al
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .4
    ; claim the block, and save more registers there
    mov eax, 1
    xchg gs:[0x38], rax                          ; claimed
    test rax, rax
    jne .3
    mov gs:[0x910], rcx                          ; saved
    mov gs:[0x920], rsi                          ; saved
    mov gs:[0x930], rbp                          ; saved
    mov gs:[0x940], r8                           ; saved
    mov gs:[0x948], r9                           ; saved
    mov gs:[0x950], r10                          ; saved
    mov gs:[0x958], r11                          ; saved
    ; a short range lies in the regions of its start and its end
    mov rax, gs:[0x920]                          ; saved
    mov rcx, rax
    cmp rcx, 0x200000
    ja .0
    mov rax, [rsp]
    mov rdx, rax
    add rcx, rdx
    mov rax, 0x777700000000
    shr rdx, 0x15
    movzx edx, dl
    inc qword ptr [rax+rdx*8+0xc0]
    shr rcx, 0x15
    movzx ecx, cl
    inc qword ptr [rax+rcx*8+0xc0]
    jmp .1
.0:
    ; void all that is known of readable pages
    mov rax, 0x777700000000
    inc qword ptr [rax+0x40]
.1:
    ; restore those registers, and release the block
    mov rcx, gs:[0x910]                          ; saved
    mov rsi, gs:[0x920]                          ; saved
    mov rbp, gs:[0x930]                          ; saved
    mov r8, gs:[0x940]                           ; saved
    mov r9, gs:[0x948]                           ; saved
    mov r10, gs:[0x950]                          ; saved
    mov r11, gs:[0x958]                          ; saved
    mov qword ptr gs:[0x38], 0                   ; claimed
.2:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    add al, 0x7f
    sahf
    pop rax
    ret 0x88
.3:
    ; rare: another stub has the block
    jmp .2
.4:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .2
