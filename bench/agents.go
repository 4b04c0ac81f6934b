package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// mockFleet is a Caddy before four mock LLM servers.
type mockFleet struct {
	servers []*rig.LLM
	site    string
	client  *http.Client
	failed  atomic.Int32
}

func (f *mockFleet) ask(key, system, text string) time.Duration {
	body, _ := json.Marshal(map[string][]message{"messages": {{"system", system}, {"user", text}}})
	request, _ := http.NewRequest(http.MethodPost, "http://"+f.site+"/v1/chat/completions", bytes.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+key)
	start := time.Now()
	if reply, _ := rig.Fetch(f.client, request); reply.Status != http.StatusOK {
		f.failed.Add(1)
	}
	return time.Since(start)
}

// together sends some prompts at once.
func (f *mockFleet) together(n int, system string) time.Duration {
	var running sync.WaitGroup
	start := time.Now()
	for i := range n {
		running.Go(func() { f.ask("batch", system, fmt.Sprint("Task ", i)) })
	}
	running.Wait()
	return time.Since(start)
}

type scene struct {
	name       string
	slots      int
	tellsSlots bool
	work       time.Duration
	play       func(*mockFleet) string
}

var scenes = []scene{
	{"16 sub-agents share a system prompt of 60 kB; four slots each, not told: time for all", 4, false, 500 * time.Millisecond, func(f *mockFleet) string {
		return duration(f.together(16, strings.Repeat("You are an agent. ", 3400)))
	}},
	{"One client sends 100 prompts of 500 ms to eight slots: another's wait", 2, true, 500 * time.Millisecond, func(f *mockFleet) string {
		var batch sync.WaitGroup
		batch.Go(func() { f.together(100, "") })
		defer batch.Wait()
		time.Sleep(300 * time.Millisecond)
		return duration(f.ask("chat", "", "Hello") - 500*time.Millisecond)
	}},
	{"One server answers 503 while it loads: prompts of 150 that fail", 4, true, 20 * time.Millisecond, func(f *mockFleet) string {
		f.servers[0].Fault.Store(http.StatusServiceUnavailable)
		var running sync.WaitGroup
		for client := range 6 {
			running.Go(func() {
				for i := range 25 {
					f.ask("chat", "", fmt.Sprint(client, " ", i))
				}
			})
		}
		running.Wait()
		return fmt.Sprint(f.failed.Swap(0))
	}},
}

func agents(s settings) error {
	rows := [][]string{{"", "prompt", "least_conn"}}
	for _, c := range scenes {
		progress.Printf("agents: %s", c.name)
		row := []string{c.name}
		for _, policy := range []string{promptPolicy, "least_conn"} {
			cell, err := c.run(s, policy)
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	printTable("Four mock LLM servers", rows)
	return nil
}

func (c scene) run(s settings, policy string) (string, error) {
	f := &mockFleet{client: rig.NewClient()}
	var addresses []string
	for range 4 {
		mock := rig.NewLLM("mock", c.slots, c.work)
		mock.TellsSlots = c.tellsSlots
		server := &rig.Server{Address: rig.FreeAddress(), Handler: mock}
		if err := server.Start(); err != nil {
			return "", err
		}
		defer server.Kill()
		f.servers, addresses = append(f.servers, mock), append(addresses, server.Address)
	}
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\n}", strings.Join(addresses, " "), policy))
	if err != nil {
		return "", err
	}
	defer caddy.Stop()
	f.site = caddy.Site
	cell := c.play(f)
	if failed := f.failed.Load(); failed > 0 {
		return "", fmt.Errorf("%d prompts have failed", failed)
	}
	return cell, nil
}
