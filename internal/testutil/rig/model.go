package rig

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"time"
)

// gguf builds a model file in llama.cpp's format, version 3.
type gguf struct {
	fields, tensors, data   []byte
	fieldCount, tensorCount uint64
}

// The format's numbers for the types of values.
const (
	ggufUint32, ggufInt32, ggufFloat32, ggufString, ggufArray = 4, 5, 6, 8, 9
	ggufAlignment                                             = 32
)

var little = binary.LittleEndian

func ggufText(b []byte, text string) []byte {
	return append(little.AppendUint64(b, uint64(len(text))), text...)
}

func (g *gguf) field(name string, kind uint32, value []byte) {
	g.fields, g.fieldCount = append(little.AppendUint32(ggufText(g.fields, name), kind), value...), g.fieldCount+1
}

func (g *gguf) array(name string, kind uint32, length int, values []byte) {
	g.field(name, ggufArray, append(little.AppendUint64(little.AppendUint32(nil, kind), uint64(length)), values...))
}

// width is the length of the model's vectors, and so of every tensor's rows.
const width = 64

func (g *gguf) tensor(name string, rows int, value func(row int) float32) {
	g.tensors = little.AppendUint64(little.AppendUint64(little.AppendUint32(ggufText(g.tensors, name+".weight"), 2), width), uint64(rows))
	// Type 0 is float32. With these sizes every tensor ends on the alignment.
	g.tensors, g.tensorCount = little.AppendUint64(little.AppendUint32(g.tensors, 0), uint64(len(g.data))), g.tensorCount+1
	for i := range width * rows {
		g.data = little.AppendUint32(g.data, math.Float32bits(value(i/width)))
	}
}

// WriteModel writes a llama of one layer with random weights. A token is a character, and it only ever says printable ones.
func WriteModel(file string, seed uint64) error {
	const unspoken = 3 + 256
	const normal, unknown, control, rawByte = 1, 2, 3, 6
	var g gguf
	var tokens, kinds []byte
	add := func(token string, kind uint32) {
		tokens, kinds = ggufText(tokens, token), little.AppendUint32(kinds, kind)
	}
	add("<unk>", unknown)
	add("<s>", control)
	add("</s>", control)
	for b := range 256 {
		add(fmt.Sprintf("<0x%02X>", b), rawByte)
	}
	for _, letter := range "▁abcdefghijklmnopqrstuvwxyz" {
		add(string(letter), normal)
	}
	vocabulary := len(kinds) / 4
	g.field("general.architecture", ggufString, ggufText(nil, "llama"))
	g.field("tokenizer.ggml.model", ggufString, ggufText(nil, "llama"))
	g.array("tokenizer.ggml.tokens", ggufString, vocabulary, tokens)
	g.array("tokenizer.ggml.token_type", ggufInt32, vocabulary, kinds)
	g.array("tokenizer.ggml.scores", ggufFloat32, vocabulary, make([]byte, 4*vocabulary))
	g.field("llama.attention.layer_norm_rms_epsilon", ggufFloat32, little.AppendUint32(nil, math.Float32bits(1e-5)))
	for name, value := range map[string]uint32{"context_length": 8192, "embedding_length": width, "feed_forward_length": width, "block_count": 1, "attention.head_count": 2} {
		g.field("llama."+name, ggufUint32, little.AppendUint32(nil, value))
	}

	random := rand.New(rand.NewPCG(seed, 1))
	noise := func(int) float32 { return float32(random.NormFloat64()) / 8 }
	g.tensor("token_embd", vocabulary, noise)
	g.tensor("output", vocabulary, func(token int) float32 {
		if token < unspoken {
			return 0
		}
		return noise(token)
	})
	for _, name := range []string{"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"} {
		g.tensor(name, 1, func(int) float32 { return 1 })
	}
	for _, name := range []string{"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"} {
		g.tensor("blk.0."+name, width, noise)
	}
	head := little.AppendUint64(little.AppendUint64(little.AppendUint32([]byte("GGUF"), 3), g.tensorCount), g.fieldCount)
	head = append(append(head, g.fields...), g.tensors...)
	head = append(head, make([]byte, -len(head)&(ggufAlignment-1))...)
	return os.WriteFile(file, append(head, g.data...), 0o600)
}

// StartLlama runs a llama-server with two slots, and waits until it has loaded its model.
func StartLlama(program, model string, options ...string) (*Process, error) {
	address := FreeAddress()
	_, port, _ := net.SplitHostPort(address)
	server, err := Run(exec.Command(program, append([]string{"--offline", "--host", "127.0.0.1", "--port", port, "--model", model,
		"--threads", "1", "--ctx-size", "8192", "--parallel", "2", "--chat-template", "chatml"}, options...)...), address)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(startTimeout); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if reply, _ := Get(NewClient(), "http://"+address+"/health"); reply.Status == http.StatusOK {
			return server, nil
		}
	}
	server.Stop()
	return nil, fmt.Errorf("llama-server did not load its model: %s", server.Output())
}
