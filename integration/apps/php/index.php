<?php
// A login in PHP's own session files. A user who is not logged in gets 401.
$path = parse_url($_SERVER['REQUEST_URI'], PHP_URL_PATH);
if ($path === '/crash') {
    posix_kill(getmypid(), 9);
}
if (file_exists(session_save_path() . '/broken')) {
    http_response_code(500);
    exit;
}
session_start();
if ($path === '/login') {
    session_regenerate_id(true);
    $_SESSION['user'] = true;
} elseif ($path !== '/' && !isset($_SESSION['user'])) {
    http_response_code(401);
} elseif ($path === '/busy') {
    // Says that this child is busy, and keeps it so until the test releases it.
    touch(session_save_path() . '/busy-' . getmypid());
    while (!file_exists(session_save_path() . '/release')) {
        usleep(20000);
    }
}
echo getenv('BACKEND');
