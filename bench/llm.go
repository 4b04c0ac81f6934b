package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

const chats, turns = 24, 6

const conversationPolicy, promptPolicy = "consistent_ring conversation {\nheadroom 2\n}", "consistent_ring prompt"

func llmServers(s settings) error {
	program, err := rig.Find("llama-server")
	if err != nil {
		fmt.Printf("\nLeft out: LLM servers, because llama-server is not on the PATH; conda-forge has it in llama.cpp\n")
		return nil
	}
	model := filepath.Join(s.dir, "tiny.gguf")
	if err := rig.WriteModel(model, 1); err != nil {
		return err
	}
	rows := [][]string{{"", "follow-up turns that moved", "prompt tokens from cache"}}
	for _, c := range []struct {
		name, policy string
		header       bool
	}{
		{"round_robin", "round_robin", false},
		{"a header that every client adds", "consistent_ring header X-Session-Id {\nheadroom 2\n}", true},
		{"conversation, with unchanged clients", conversationPolicy, false},
		{"prompt, with unchanged clients", promptPolicy, false},
	} {
		progress.Printf("llm: %s", c.name)
		moved, cached, err := runChats(s, program, model, c.policy, c.header)
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
		rows = append(rows, []string{c.name, fmt.Sprintf("%d of %d", moved, chats*(turns-1)), percent(cached)})
	}
	printTable("Three llama-servers: short chats", rows)

	rows = [][]string{{"", "mean time of a request", "prompt tokens from cache"}}
	for _, policy := range []string{"least_conn", conversationPolicy, promptPolicy} {
		name := strings.TrimPrefix(strings.Split(policy, " {")[0], "consistent_ring ")
		progress.Printf("llm: documents, %s", name)
		mean, cached, err := askQuestions(s, program, model, policy)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		rows = append(rows, []string{name, duration(mean), percent(cached)})
	}
	printTable("Three llama-servers: questions on shared documents, from four clients at once", rows)
	return nil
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

// llamas is a Caddy before three servers that start cold.
type llamas struct {
	processes []*rig.Process
	site      string
	client    *http.Client
	// cached and computed count the tokens of all prompts.
	cached, computed atomic.Int64
}

func startLlamas(s settings, program, model, policy string) (*llamas, error) {
	l := &llamas{client: rig.NewClient()}
	var addresses []string
	for range 3 {
		server, err := rig.StartLlama(program, model)
		if err != nil {
			l.stop()
			return nil, err
		}
		l.processes, addresses = append(l.processes, server), append(addresses, server.Address)
	}
	caddy, err := startCaddy(s, fmt.Sprintf("reverse_proxy %s {\nlb_policy %s\nheader_down Backend {upstream_hostport}\n}", strings.Join(addresses, " "), policy))
	if err != nil {
		l.stop()
		return nil, err
	}
	l.processes, l.site = append(l.processes, caddy.Process), caddy.Site
	return l, nil
}

func (l *llamas) stop() {
	for _, p := range l.processes {
		p.Stop()
	}
}

func (l *llamas) ask(history []message, session string) (answer message, backend string, err error) {
	body, _ := json.Marshal(map[string]any{"model": "tiny", "messages": history, "max_tokens": 16, "temperature": 0})
	request, _ := http.NewRequest(http.MethodPost, "http://"+l.site+"/v1/chat/completions", bytes.NewReader(body))
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("X-Session-Id", session)
	var result completion
	reply, err := rig.Fetch(l.client, request)
	if err != nil || json.Unmarshal([]byte(reply.Body), &result) != nil || len(result.Choices) == 0 {
		return answer, "", errors.Join(err, fmt.Errorf("the answer has status %d: %.300s", reply.Status, reply.Body))
	}
	l.cached.Add(int64(result.Timings.Cached))
	l.computed.Add(int64(result.Timings.Computed))
	return result.Choices[0].Message, reply.Header.Get("Backend"), nil
}

func (l *llamas) cachedShare() float64 {
	return float64(l.cached.Load()) / float64(l.cached.Load()+l.computed.Load())
}

func randomWords(random *rand.Rand, n int) string {
	words := make([]string, n)
	for i := range words {
		words[i] = strconv.FormatUint(random.Uint64(), 36)
	}
	return strings.Join(words, " ")
}

// runChats takes the chats in a new order in each round.
func runChats(s settings, program, model, policy string, withHeader bool) (moved int, cachedShare float64, err error) {
	l, err := startLlamas(s, program, model, policy)
	if err != nil {
		return 0, 0, err
	}
	defer l.stop()
	random := rand.New(rand.NewPCG(1, 1))
	var histories [chats][]message
	var homes [chats]string
	for turn := range turns {
		for _, chat := range random.Perm(chats) {
			histories[chat] = append(histories[chat], message{"user", randomWords(random, 12)})
			answer, backend, err := l.ask(histories[chat], when(withHeader, strconv.Itoa(chat)))
			if err != nil {
				return 0, 0, err
			}
			if turn > 0 && homes[chat] != backend {
				moved++
			}
			histories[chat], homes[chat] = append(histories[chat], answer), backend
		}
	}
	return moved, l.cachedShare(), nil
}

// askQuestions asks six questions on each of twelve documents, in a random order.
func askQuestions(s settings, program, model, policy string) (mean time.Duration, cachedShare float64, err error) {
	const documents, questions, askers = 12, 6, 4
	l, err := startLlamas(s, program, model, policy)
	if err != nil {
		return 0, 0, err
	}
	defer l.stop()
	random, texts, queue := rand.New(rand.NewPCG(1, 1)), make([]string, documents), make(chan string, documents*questions)
	for i := range texts {
		texts[i] = randomWords(random, 200)
	}
	for _, i := range random.Perm(documents * questions) {
		queue <- texts[i%documents] + " " + randomWords(random, 4)
	}
	close(queue)
	var total atomic.Int64
	failures := make([]error, askers)
	var asking sync.WaitGroup
	for asker := range askers {
		asking.Go(func() {
			for question := range queue {
				start := time.Now()
				_, _, err := l.ask([]message{{"user", question}}, "")
				failures[asker] = cmp.Or(failures[asker], err)
				total.Add(int64(time.Since(start)))
			}
		})
	}
	asking.Wait()
	return time.Duration(total.Load() / (documents * questions)), l.cachedShare(), errors.Join(failures...)
}
