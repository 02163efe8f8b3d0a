package main

import (
	"fmt"
	"runtime"
	"sync"
)

type node struct {
	next  *node
	value int
}

//go:noinline
func t_push(list *node, value int) *node { return &node{list, value} }

//go:noinline
func t_value(n *node) int { return n.value }

//go:noinline
func t_sum(list *node) (sum int) {
	for ; list != nil; list = list.next {
		sum += t_value(list)
	}
	return sum
}

func main() {
	var workers sync.WaitGroup
	sums := make([]int, 4)
	for worker := range sums {
		workers.Add(1)
		go func(sum *int) {
			defer workers.Done()
			for round := 0; round < 10; round++ {
				var list *node
				for value := 0; value < 200; value++ {
					list = t_push(list, value)
				}
				runtime.GC()
				*sum += t_sum(list)
			}
		}(&sums[worker])
	}
	workers.Wait()
	fmt.Println(sums)
}
