package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const chats, turns = 24, 6

func llmServers(s settings) error {
	program, err := rig.Find("llama-server")
	if err != nil {
		fmt.Printf("\nLeft out: LLM servers, because llama-server is not on the PATH; conda-forge has it in llama.cpp\n")
		return nil
	}
	model := filepath.Join(s.dir, "tiny.gguf")
	if err := writeModel(model); err != nil {
		return err
	}
	rows := [][]string{{"", "follow-up turns that moved", "prompt tokens from cache"}}
	for _, c := range []struct {
		name, policy string
		header       bool
	}{
		{"round_robin", "round_robin", false},
		{"a header that every client adds", "consistent_ring header X-Session-Id {\nheadroom 2\n}", true},
		{"conversation, with unchanged clients", "consistent_ring conversation {\nheadroom 2\n}", false},
	} {
		progress.Printf("llm: %s", c.name)
		moved, cached, err := runChats(s, program, model, c.policy, c.header)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		rows = append(rows, []string{c.name, fmt.Sprintf("%d of %d", moved, chats*(turns-1)), percent(cached)})
	}
	printTable("Three llama-servers", rows)
	return nil
}

func startLlama(program, model string) (*rig.Process, error) {
	address := rig.FreeAddress()
	_, port, _ := net.SplitHostPort(address)
	server, err := rig.Run(exec.Command(program, "--offline", "--host", "127.0.0.1", "--port", port, "--model", model,
		"--threads", "1", "--ctx-size", "8192", "--parallel", "2", "--chat-template", "chatml"), address)
	for tries := 0; err == nil; tries++ {
		if reply, _ := rig.Get(rig.NewClient(), "http://"+address+"/health"); reply.Status == http.StatusOK {
			return server, nil
		}
		if time.Sleep(100 * time.Millisecond); tries == 300 {
			server.Stop()
			err = fmt.Errorf("llama-server did not load its model: %s", server.Output())
		}
	}
	return nil, err
}

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

type completion struct {
	Choices []struct{ Message message }
	Timings struct {
		Cached   int `json:"cache_n"`
		Computed int `json:"prompt_n"`
	}
}

// runChats takes the chats in a new order in each round, on servers that start cold.
func runChats(s settings, program, model, policy string, withHeader bool) (moved int, cachedShare float64, err error) {
	var addresses []string
	for range 3 {
		server, err := startLlama(program, model)
		if err != nil {
			return 0, 0, err
		}
		defer server.Stop()
		addresses = append(addresses, server.Address)
	}
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\nheader_down Backend {upstream_hostport}\n}", strings.Join(addresses, " "), policy))
	if err != nil {
		return 0, 0, err
	}
	defer caddy.Stop()
	random, client := rand.New(rand.NewPCG(1, 1)), rig.NewClient()
	var histories [chats][]message
	var homes [chats]string
	var cached, computed int
	for turn := range turns {
		for _, chat := range random.Perm(chats) {
			var words []string
			for range 12 {
				words = append(words, strconv.FormatUint(random.Uint64(), 36))
			}
			histories[chat] = append(histories[chat], message{"user", strings.Join(words, " ")})
			body, _ := json.Marshal(map[string]any{"model": "tiny", "messages": histories[chat], "max_tokens": 16, "temperature": 0})
			request, _ := http.NewRequest(http.MethodPost, "http://"+caddy.Site+"/v1/chat/completions", bytes.NewReader(body))
			if request.Header.Set("Content-Type", "application/json"); withHeader {
				request.Header.Set("X-Session-Id", strconv.Itoa(chat))
			}
			var answer completion
			reply, err := rig.Fetch(client, request)
			if err != nil || json.Unmarshal([]byte(reply.Body), &answer) != nil || len(answer.Choices) == 0 {
				return 0, 0, errors.Join(err, fmt.Errorf("the answer has status %d: %.300s", reply.Status, reply.Body))
			}
			if turn > 0 && homes[chat] != reply.Header.Get("Backend") {
				moved++
			}
			histories[chat], homes[chat] = append(histories[chat], answer.Choices[0].Message), reply.Header.Get("Backend")
			cached, computed = cached+answer.Timings.Cached, computed+answer.Timings.Computed
		}
	}
	return moved, float64(cached) / float64(cached+computed), nil
}
