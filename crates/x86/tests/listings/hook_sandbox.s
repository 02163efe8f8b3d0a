    ; BODY
    push rax
    lahf
    seto al
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .2
    ; claim the block, and save more registers there
    mov eax, 1
    xchg gs:[0x38], rax                          ; claimed
    test rax, rax
    jne .1
    mov gs:[0x910], rcx                          ; saved
    mov gs:[0x920], rsi                          ; saved
    mov gs:[0x930], rbp                          ; saved
    mov gs:[0x940], r8                           ; saved
    mov gs:[0x948], r9                           ; saved
    mov gs:[0x950], r10                          ; saved
    mov gs:[0x958], r11                          ; saved
    ; make a demand
    mov qword ptr gs:[0x90], 0x63617002          ; demand
    call ask
    ; no stub makes a system call from here on
    mov rax, 0x777700000000
    mov qword ptr [rax+0x80], 1
    ; restore those registers, and release the block
    mov rcx, gs:[0x910]                          ; saved
    mov rsi, gs:[0x920]                          ; saved
    mov rbp, gs:[0x930]                          ; saved
    mov r8, gs:[0x940]                           ; saved
    mov r9, gs:[0x948]                           ; saved
    mov r10, gs:[0x950]                          ; saved
    mov r11, gs:[0x958]                          ; saved
    mov qword ptr gs:[0x38], 0                   ; claimed
.0:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    add al, 0x7f
    sahf
    pop rax
    ret 0x88
.1:
    ; rare: another stub has the block
    jmp .0
.2:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .0
